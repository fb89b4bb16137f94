"""A project, and the commands that its maintainer types. Only the compiler and the test hosts are mocks."""

import hashlib
import itertools
import json

from support.files import write_files

RECIPE = 'name = "tiny"\nsource.path = "tiny"\n{top}\n[test]\ngpu-command = ["gpu"]\n{test}\n'
_runs = itertools.count()


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


class Project:
    """Its commands run outside its folder, so `publish` has to remember where the recipe is."""

    def __init__(self, kiln, mock, folder):
        self.kiln, self.mock, self.folder = kiln, mock, folder
        self.dist, self.site, self.recipe = folder / "dist", folder / "site", folder / "recipe.toml"
        self.write_source(0)
        self.write_recipe()

    def write_source(self, edition):
        # Each project has its own bytes, since several may share one cache.
        write_files(self.folder, {"tiny/setup.py": f"setup(name='tiny')  # {self.folder.name} {edition}"})

    def write_recipe(self, top="", test=""):
        self.recipe.write_text(RECIPE.format(top=top, test=test))

    def build(self, variant="cpu", python="3.11", *, smoke="passed", compiles=True, dist=None):
        self.mock.smoke, self.mock.compiles = smoke, compiles
        cell = ["--variant", variant, "--torch", "2.11", "--python", python]
        options = [] if smoke else ["--no-test"]
        return self.kiln("build", self.recipe, *cell, *options, "--dist", dist or self.dist)

    def wheel(self, variant="cpu", python="3.11"):
        return max(self.dist.glob(f"whl/{variant}/*-cp{python.replace('.', '')}-*.whl"))

    def bundle(self, variant="cpu"):
        return self.kiln(
            "test", self.recipe, "--variant", variant, "--bundle", self.folder / "bundle", "--dist", self.dist
        )

    def run_tests(self, *outcomes, gpu=None, time="2026-01-01T00:00:00Z"):
        """Write a bundle, and return the results file of a host where each wheel has the outcome after it."""
        made = self.bundle(outcomes[0].parent.name)
        assert made.status == 0, made.err
        manifest = json.loads((self.folder / "bundle/torchkiln-bundle.json").read_text())
        level, run = "full" if gpu else "import", f"run{next(_runs)}"
        facts = {"level": level, "gpu": gpu, "tests": manifest["suites"]["tiny"]["fingerprints"][level]}
        results = [
            {"schema": 1, "artifact": file.name, "sha256": sha256(file), "outcome": outcome, outcome: 1}
            | {**facts, "time": time, "run": run}
            for file, outcome in zip(outcomes[::2], outcomes[1::2], strict=True)
        ]
        return self.report(time=time, results=results, after=manifest.get("after", []))

    def report(self, **fields):
        file = self.folder / f"results{next(_runs)}.json"
        file.write_text(json.dumps({"schema": 1, "run": file.stem, "results": [], "timings": [], **fields}))
        return file

    def take_in(self, file, command="test"):
        return self.kiln(command, "--results", file, "--dist", self.dist)

    def test(self, *outcomes, **facts):
        return self.take_in(self.run_tests(*outcomes, **facts))

    def publish(self, *flags, to=None, source=None):
        return self.kiln("publish", to or self.site, "--dist", source or self.dist, *flags)

    def there(self, file, site=None):
        return (site or self.site) / file.relative_to(self.dist)

    def listed(self, file, site=None):
        page = self.there(file, site).with_name("index.html")
        return page.exists() and file.name in page.read_text()
