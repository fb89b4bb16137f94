def _torchkiln_load(name: str, file: str) -> None:
    """Added by torchkiln: this package outranks the extension module of its name, and gives way to it."""
    import importlib.util
    import sys
    from pathlib import Path

    spec = importlib.util.spec_from_file_location(name, str(Path(__file__).parent.parent / file))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
