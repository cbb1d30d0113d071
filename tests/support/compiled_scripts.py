"""Has fakeredis compile each Lua script once, as Redis does. It would compile one for every call."""

from functools import cache

from fakeredis.commands_mixins.scripting_mixin import ScriptingCommandsMixin


class _Runtime:
    def __init__(self, runtime):
        self._runtime, self._compile = runtime, cache(runtime.compile)

    def __getattr__(self, name):
        return getattr(self._runtime, name)

    def execute(self, script):
        return self._compile(script)()


def compile_scripts_once():
    runtime_of = ScriptingCommandsMixin._get_server_runtime

    def compiling_once(socket, server):
        if not hasattr(server, "compiling_once"):
            server.compiling_once = _Runtime(runtime_of(socket, server))
        return server.compiling_once

    ScriptingCommandsMixin._get_server_runtime = compiling_once
