rules:
  secrets-outside-env:
    # A reusable workflow gets these secrets from its caller, by name. It has no environment of its own.
    ignore:
      - build-and-publish.yml
