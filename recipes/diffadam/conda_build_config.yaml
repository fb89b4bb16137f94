# For plain `conda-build recipes/diffadam`. torchkiln sets every one of these from the cell.
python:
  - 3.11.* *_cpython
pytorch:
  - 2.13.0
# The start of pytorch's build string: cpu, cuda112, cuda126.
pytorch_build:
  - cpu
cuda_compiler_version:
  - None

cxx_compiler:
  - gxx
cxx_compiler_version:
  - 13
c_stdlib:
  - sysroot
c_stdlib_version:
  - "2.28"
