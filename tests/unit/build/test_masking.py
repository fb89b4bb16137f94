import shlex

import pytest
from hypothesis import given, settings, strategies as st

from torchkiln.build.masking import Masker, public_value


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("FORCE_CUDA", "1", None),
        ("MAMBA_FORCE_BUILD", "TRUE", None),
        ("MAX_JOBS", "12", None),
        ("TCNN_CUDA_ARCHITECTURES", "80;90", None),
        ("CFLAGS", "-O2 -g0 -std=c++17 -march=native -DNDEBUG -DFAST=1 -fno-math-errno", None),
        ("CFLAGS", "-I/home/me/include -include /x/h.h", "-I**** -include ****"),
        (
            "CFLAGS",
            "-DLICENSE_KEY=abc -D KEY=123 '-DNAME=\"a -O2\"'",
            "-DLICENSE_KEY=**** -D **** -DNAME=****",
        ),
        ("CFLAGS", "-Wp,-DKEY=abc -frandom-seed=abc", "**** ****"),
        ("CFLAGS", "-O2 'unclosed", "****"),
        ("CMAKE_ARGS", "-DUSE_X=ON -DTOKEN:STRING=abc", "-DUSE_X=ON -DTOKEN:STRING=****"),
        ("MAX_JOBS", "hunter2", "****"),
        ("PIN", "1234", "****"),
        ("APIKEY", "-O2", "****"),
        ("MIRROR", "https://me:a/b@mirror.example/x", "****"),
    ],
)
def test_a_value_is_shown_only_where_it_is_known_to_be_safe(name, value, shown):
    assert public_value(name, value) == (shown or value)


@settings(derandomize=True, deadline=None)
@given(st.text("ab1 '\"\\$/=-\n", max_size=6), st.text("ab1 '\"\\$/=-\n", max_size=6), st.booleans())
def test_a_secret_is_masked_however_a_tool_quotes_it(before, after, in_flags):
    secret = f"{before}Zq7sesame{after}"
    name, value = ("CFLAGS", shlex.join(["-O2", f"-DKEY={secret}"])) if in_flags else ("ANY_NAME", secret)
    masker = Masker({name: value})
    for line in f"{value}\n{secret!r}\n{shlex.quote(secret)}\n{public_value(name, value)}".splitlines():
        assert "sesame" not in masker.mask(line)


def test_a_short_value_or_a_local_path_does_not_garble_a_compilers_error(tmp_path):
    masker = Masker({"CFLAGS": "-DSIZE=42 -DMODE=fast", "HEADERS": str(tmp_path)})
    line = f"{tmp_path}/a.h:42: error: breakfast"
    assert masker.mask(f"-DSIZE=42 -DMODE=fast {line}") == f"-DSIZE=**** -DMODE=**** {line}"
