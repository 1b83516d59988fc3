"""With this pytest plugin, tests of the kernels take the Arm instruction sets for this machine's own."""

import contextlib

from tests.arithmetic.arm.emulator import emulating


def pytest_addoption(parser):
    parser.addoption("--arm-server", help="the program that test_arm.py builds")


def pytest_load_initial_conftests(early_config):
    """This comes before the tests' support is imported, which lists the instruction sets."""
    stack = contextlib.ExitStack()
    early_config.add_cleanup(stack.close)
    stack.enter_context(emulating(early_config.known_args_namespace.arm_server, "neoverse-n1"))
