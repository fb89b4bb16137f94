"""The build: recipe -> cells -> toolchain -> builder -> stamp -> audit -> smoke test -> dist/."""
