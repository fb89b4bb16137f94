"""Requirements files are read as pip's own parser reads them."""

import random
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from pip._internal.network.session import PipSession
from pip._internal.req.constructors import install_req_from_parsed_requirement
from pip._internal.req.req_file import parse_requirements

from support.files import write_files
from support.seeds import seeds
from torchkiln.errors import BadInput
from torchkiln.install import wanted
from torchkiln.install.requirements_file import Reader
from torchkiln.install.wanted import Request

HASH = "sha256:" + "ab" * 32
LINES = [
    ["Six"],
    ["a_b.c", ">=1,<2"],
    ["numpy", "[Fast,x]", "==", "1.26.*"],
    ["old==1", ";", "python_version < '3'"],
    ["new~=2.1", ";", 'sys_platform == "linux"'],
    ["locked==1.0", f" --hash={HASH}", f" --hash {HASH[:-1]}c"],
    ["ext", "@", "git+https://host/a/b.git@v1#subdirectory=c", " ; python_version > '3'"],
    ["git+https://host/a/b#egg=named"],
    ["https://host/pure-1.0-py3-none-any.whl"],
    ["-r ", "inner/more.txt"],
    ["--constraint=inner/more.txt"],
    ["label==1+cu113"],
]


def read(file, base=None):
    request = Request()
    Reader(request, "3.11", base or file.parent).read(str(file))
    return request


def as_somebody_saves_it(chance):
    lines = []
    for words in chance.sample(LINES, chance.randint(1, len(LINES))):
        gaps = [""] if words[0].startswith("-") else ["", " ", " \\\n", " \\\n    "]
        lines += chance.choices(["", "   ", "# a note, with é \\", "\t# more"], k=chance.randint(0, 2))
        joined = "".join(word + chance.choice(gaps) for word in words[:-1]) + words[-1]
        lines.append(chance.choice(["", "  "]) + joined + chance.choice(["", "  ", "  # why"]))
    text = "\n".join(lines) + chance.choice(["", "\n"])
    return text.replace("\n", chance.choice(["\n", "\r\n"])).encode(
        chance.choice(["utf-8", "utf-8-sig", "utf-16"])
    )


def test_a_file_gives_what_pip_reads_in_it(tmp_path):
    write_files(tmp_path, {"inner/more.txt": "-r last.txt\n", "inner/last.txt": "deep<3"})
    for seed in seeds(60):
        (file := tmp_path / "requirements.txt").write_bytes(as_somebody_saves_it(random.Random(seed)))
        expected = []
        for line in map(install_req_from_parsed_requirement, parse_requirements(str(file), PipSession())):
            if line.match_markers():
                one, url = wanted.of(Requirement(str(line.req))), line.link.url if line.link else ""
                hashes = [f"sha256:{digest}" for digest in line.hash_options.get("sha256", ())]
                specifier = "" if url else str(one.specifier)
                expected.append((line.constraint, one.name, specifier, sorted(one.extras), url, hashes))
        request = read(file)
        found = [
            (
                listed is request.constraints,
                one.name,
                str(one.specifier),
                sorted(one.extras),
                one.url,
                [*one.hashes],
            )
            for listed in (request.wanted, request.constraints)
            for one in listed
        ]
        assert sorted(found) == sorted(expected), file.read_bytes()


def test_paths_options_and_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "sesame")
    lines = [
        "-e ./my ops[train]",
        "ops/two --config-settings=--build-option=--fast --global-option --cuda_ext",
        "-f wheels",
        "-i https://me:${TOKEN}@host/simple --pre",
        "--only-binary :all:",
        "--no-binary A_b",
    ]
    write_files(tmp_path, {"sub/r.txt": "\n".join(lines), "sub/wheels/x": "", "sub/ops/two/x": ""})
    request = read(tmp_path / "sub/r.txt", tmp_path)
    first, second = request.wanted
    assert (first.path, first.extras, first.editable) == (tmp_path / "my ops", {"train"}, True)
    assert second.path == tmp_path / "sub/ops/two"
    assert second.config_settings == {"--build-option": ("--fast", "--cuda_ext")}
    assert request.find_links == [(tmp_path / "sub/wheels").as_uri()]
    assert (request.index_url, request.prereleases) == ("https://me:sesame@host/simple", True)
    assert (request.only_binary, request.no_binary) == ({":all:"}, {"a-b"})


def test_an_environment_gives_its_pip_list_and_keeps_condas_apart(tmp_path):
    text = (
        "dependencies:\n- pytorch::pytorch=1.12.1=py3.7_cuda11.6\n- tqdm\n- pip:\n  - ops/one\n  - -r r.txt\n"
    )
    write_files(tmp_path, {"paper/environment.yml": text, "paper/r.txt": "six"})
    request = read(tmp_path / "paper/environment.yml", tmp_path)
    assert [one.path or one.name for one in request.wanted] == [tmp_path / "paper/ops/one", "six"]
    assert [one.name + str(one.specifier) for one in request.from_conda] == ["pytorch==1.12.1.*", "tqdm"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("r.txt", "six\n\nnumpy=1.2", r"r.txt:3: 'numpy=1.2' is not"),
        ("r.txt", "six --no-deps", "r.txt:1: unrecognized arguments: --no-deps"),
        ("r.txt", "-r ./r.txt", "includes itself"),
        ("r.txt", "-f 'open", "r.txt:1: No closing quotation"),
        ("e.yml", "dependencies:\n\t- a", "e.yml:2 is not an environment"),
        ("E.YML", "name: a", "not an environment"),
    ],
)
def test_a_bad_line_is_named(tmp_path, name, text, said):
    with pytest.raises(BadInput, match=said):
        read(Path(write_files(tmp_path, {name: text}), name))
