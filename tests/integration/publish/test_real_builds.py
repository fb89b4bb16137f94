"""What only a real build can tell the gate: the masked values and the data files that it packed."""

import zipfile

from support.command import FOR_OLD_CPU, torchkiln
from support.files import write_files
from support.projects import plain_project
from support.wheels import only_wheel, record_of

RECIPE = '[tool.torchkiln]\nname = "tiny"\nmatrix = [{torch = "1.12", variants = "cpu", python = "3.10"}]\n'
VALUE = "a-value-that-nobody-may-see"


def test_a_masked_value_in_a_packed_file_is_refused_until_the_recipe_waives_that_file(tmp_path):
    prelude = "open('tiny/settings.py', 'w').write(f'KEY = {os.environ[\"LICENCE\"]!r}')"
    project = plain_project(tmp_path / "project", prelude=prelude, files={"pyproject.toml": RECIPE})
    built = torchkiln("build", *FOR_OLD_CPU, "--env", f"LICENCE={VALUE}", cwd=project)
    wheel = only_wheel(project / "dist")
    assert VALUE in zipfile.ZipFile(wheel).read("tiny/settings.py").decode()
    for words in (["publish", "../site"], ["pypi", "../upload"], ["test", "--bundle", "../bundle"]):
        said = torchkiln(*words, status=1, cwd=project).stderr
        assert "tiny/settings.py holds the masked value of LICENCE" in said and VALUE not in said
    assert "`publish` refuses it" in built.stdout and VALUE not in f"{built.stdout}{record_of(wheel)}"
    write_files(
        project, {"pyproject.toml": RECIPE + 'publish.waive-secrets = {"tiny/settings.py" = "public"}'}
    )
    torchkiln("publish", "../site", cwd=project)


def test_pypi_refuses_a_wheel_from_before_an_edit_of_its_data(tmp_path):
    files = {"pyproject.toml": RECIPE, "tiny/table.csv": "1,2\n"}
    project = plain_project(tmp_path / "project", files=files, package_data={"tiny": ["*.csv"]})
    torchkiln("build", *FOR_OLD_CPU, cwd=project)
    write_files(project, {"tiny/table.csv": "3,4\n"})
    assert "today's source" in torchkiln("pypi", "../upload", status=1, cwd=project).stderr
    write_files(project, {**files, "notes.txt": "not packed"})
    torchkiln("pypi", "../upload", cwd=project)
