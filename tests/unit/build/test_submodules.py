"""Git submodules that were not checked out."""

from support.files import write_files
from torchkiln.build.sources import git


def _listing(*paths):
    return "".join(
        f'[submodule "{n}"]\r\n\tpath = {path}\r\n\turl = ../x\r\n' for n, path in enumerate(paths)
    )


def test_empty_submodules_are_found_without_a_repository(tmp_path):
    top = tmp_path / "top"
    listed = _listing("subs/knn ; a comment", "subs/raster", '"the viewer"', "removed", ".", "../outside")
    write_files(
        top, {".gitmodules": listed, "subs/raster/.gitmodules": _listing("third/glm"), "subs/knn/.git": ""}
    )
    for folder in ("subs/raster/third/glm", "the viewer", "../outside"):
        (top / folder).mkdir(parents=True)
    knn, glm = top / "subs/knn", top / "subs/raster/third/glm"
    assert git.empty_submodules(top) == [knn, glm, top / "the viewer"]
    assert git.empty_submodules(top / "subs") == [knn, glm]
    assert git.empty_submodules(knn) == [knn]
    assert git.empty_submodules(glm.parent) == [glm]
