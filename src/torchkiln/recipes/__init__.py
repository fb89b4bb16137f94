"""Read a recipe, list its cells and stage its source."""
