"""Container engines and their images, for builds by cibuildwheel."""
