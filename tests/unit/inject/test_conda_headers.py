"""A pytorch from conda-forge that leaves the toolkit's headers out still gets them."""

from types import SimpleNamespace

from torchkiln.inject.hooks import extensions


def test_only_cuda_code_gets_the_toolkits_headers_and_only_once(monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/toolkit")
    given = ["/env/include"]
    module = SimpleNamespace(_get_cuda_arch_flags=None, include_paths=lambda device_type="cpu": given)
    extensions._use_toolchain(None, module)
    assert module.include_paths() == module.include_paths("cpu") == ["/env/include"]
    assert module.include_paths(device_type="cuda") == ["/env/include", "/toolkit/include"]
    given.append("/toolkit/include")
    assert module.include_paths("cuda") == given
