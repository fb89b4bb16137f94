"""From recipes to artifacts: `plan` lists the cells and their needs; `run` takes them through `stages`."""
