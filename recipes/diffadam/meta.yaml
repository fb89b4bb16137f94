{% set version = "0.1.0" %}
{% set number = 0 %}

{% set cuda = cuda_compiler_version %}
{% set cuda_major = 0 if cuda == "None" else cuda.split(".")[0] | int %}
{% set variant = "cu" ~ cuda.replace(".", "") if cuda_major else "cpu" %}
{% set release = pytorch.split(".")[:2] | join(".") %}

package:
  name: diffadam
  version: {{ version }}

source:
  - path: ../../pkg
    folder: pkg
  - path: ../../csrc
    folder: csrc
  - path: ../../LICENSE

build:
  number: {{ number }}
  string: {{ variant }}_torch{{ release }}_py{{ CONDA_PY }}_{{ number }}
  skip: true  # [not linux64]
  script:
    - export TORCHKILN_BUILD_VARIANT={{ variant }}
    - {{ PYTHON }} -m pip install ./pkg -vv --no-deps --no-build-isolation
{% if not cuda_major %}
  # Ranks it below the CUDA builds, where those can be installed.
  track_features:
    - diffadam-cpu
{% endif %}
  # pytorch's run export says neither cpu nor CUDA, so the pins under `run` replace it.
  ignore_run_exports_from:
    - pytorch
    - cudatoolkit
    - cuda-version

requirements:
  # No CUDA compiler: the kernels include no header, so the toolkit's NVRTC can compile them.
  build:
    - {{ compiler('cxx') }}
    - {{ stdlib('c') }}
  host:
    - python
    - pip
    - setuptools >=61
    - wheel
    - pytorch {{ pytorch }} {{ pytorch_build }}*
{% if cuda_major >= 12 %}
    - cuda-version {{ cuda }}.*
{% elif cuda_major %}
    - cudatoolkit {{ cuda }}.*
{% endif %}
  run:
    - python
    - pytorch {{ release }}.* {{ pytorch_build }}*
{% if cuda_major >= 12 %}
    - cuda-version >={{ cuda }},<{{ cuda_major + 1 }}
{% elif cuda_major %}
    # One cuda112 build of pytorch serves every toolkit 11, so the toolkit decides between our builds.
    - cudatoolkit {{ cuda }}.*
{% endif %}

test:
  requires:
    - pytest
  source_files:
    - pkg/tests/test_smoke.py
  imports:
    - diffadam
  commands:
    - python -c "import diffadam; assert diffadam.build_info()['variant'] == '{{ variant }}'"
    - python -c "import diffadam; assert diffadam.build_info()['version'] == '{{ version }}'"
    - pytest pkg/tests/test_smoke.py

about:
  summary: Fused, differentiable Adam and AdamW for PyTorch
  description: |
    Drop-in replacements for torch.optim.Adam and AdamW that update many tensors in one
    kernel launch, and a functional step that autograd can differentiate.
  license: Apache-2.0
  license_family: Apache
  license_file: LICENSE
