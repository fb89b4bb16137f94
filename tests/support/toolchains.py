"""Toolchains, and configs for the code that runs under one."""

import functools

from support.cells import cell_of
from torchkiln.inject.config import Config, Pool
from torchkiln.toolchain import activation, selection


@functools.cache
def toolchain_for(archs):
    return selection.choose(cell_of("", "2.11.0", "cu130", "3.11").torch, "3.11", archs)


def config_in(work, **fields):
    """Write the config of a toolchain that has no compiler."""
    config = Config(str(work), str(work), {}, "", (), (), Pool(str(work), 1, 1))._replace(**fields)
    for folder in (config.layout.wrappers, config.layout.asked, config.layout.compiles):
        folder.mkdir(parents=True)
    activation.copy_code(config.layout.code)
    config.write()
    return config
