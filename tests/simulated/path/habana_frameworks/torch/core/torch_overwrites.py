"""What the bridge does to every module of the process in lazy mode.

A module that becomes another's child gets a name, and two hooks that read it for the profiler. Looking up a
parameter or a child leaves a note on the module.
"""

from torch import nn

names = []


def _pre_fwd_hook(module, inputs):
    names.append(module.custom_name)


def _post_fwd_hook(module, inputs, output):
    names.pop()


def naming(adopt):
    def adopt_and_name(parent, name, child):
        if isinstance(child, nn.Module) and not vars(child).get("names_hook"):
            vars(child).update(custom_name=name, names_hook=True)
            child.register_forward_pre_hook(_pre_fwd_hook)
            child.register_forward_hook(_post_fwd_hook, always_call=True)
        adopt(parent, name, child)

    return adopt_and_name


def noting(look_up):
    def look_up_and_note(module, name):
        found = look_up(module, name)
        vars(module).setdefault("checked_parameters", set()).add(name)
        return found

    return look_up_and_note


STOCK = {name: getattr(nn.Module, name) for name in ("add_module", "__setattr__", "__getattr__")}
LAZY = {name: (noting if name == "__getattr__" else naming)(method) for name, method in STOCK.items()}


def set_mode(lazy):
    for name, method in (LAZY if lazy else STOCK).items():
        setattr(nn.Module, name, method)
