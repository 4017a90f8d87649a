"""Where networks run. A provider that cannot work is refused, and never replaced by another.

To add one, write a file here that defines `PROVIDER`, and add its name to `ProviderName` in settings.py.
"""

import importlib
import importlib.metadata
from typing import get_args

import onnxruntime as ort

from segserve.errors import ModelError, SetupError
from segserve.runtime.providers.provider import Provider, ProviderConfig
from segserve.settings import Precision, ProviderName
from segserve.system.limits import has_bfloat16

__all__ = [
    "CPU",
    "PROVIDERS",
    "Provider",
    "ProviderConfig",
    "cannot_run",
    "check_precision",
    "install_command",
    "resolve",
    "takes_device_id",
]

PROVIDERS: dict[str, Provider] = {
    name: importlib.import_module(f"{__name__}.{name}").PROVIDER for name in get_args(ProviderName)
}
CPU = PROVIDERS["cpu"]
_BY_WHEEL = {provider.wheel: provider for provider in PROVIDERS.values() if provider.wheel}


def resolve(name: str) -> Provider:
    """The provider that a setting means, with its libraries loaded."""
    _refuse_several_wheels()
    provider = _best_built_in() if name == "auto" else PROVIDERS[name]
    if not provider.wheel:
        _load_plugin(provider)
    elif provider.ort_name in ort.get_available_providers():
        provider.load_libraries()
    else:
        raise SetupError(
            f"provider {name} is not in the installed onnxruntime, which has no "
            f"{provider.ort_name}. {_requirements(provider)}"
        )
    return provider


def _refuse_several_wheels() -> None:
    wheels = [wheel for wheel in _BY_WHEEL if any(importlib.metadata.distributions(name=wheel))]
    if len(wheels) > 1:
        raise SetupError(
            f"{' and '.join(wheels)} are both installed and overwrite each other's files; "
            f"keep one: {install_command(_BY_WHEEL[wheels[-1]])}"
        )


def _best_built_in() -> Provider:
    """A device comes first, and onnxruntime's own kernels last. A plugin must be asked for."""
    built = [each for each in _BY_WHEEL.values() if each.ort_name in ort.get_available_providers()]
    return max(built, key=lambda each: (each.is_device, not each.is_reference))


def _load_plugin(provider: Provider) -> None:
    try:
        provider.load_libraries()
    except ImportError:
        raise SetupError(
            f"provider {provider.name} needs its extra: {install_command(provider)}"
        ) from None
    except Exception as error:  # onnxruntime's errors share no base class.
        raise cannot_run(provider, str(error)) from None


def takes_device_id(name: str) -> bool:
    """Whether a setting may mean a provider whose devices are chosen by the option device_id."""
    return name == "auto" or PROVIDERS[name].arena_option is not None


def install_command(provider: Provider) -> str:
    install = f"pip install {provider.packages}"
    if not provider.wheel:
        return install
    return f"pip uninstall -y {' '.join(_BY_WHEEL)} && {install}"


def cannot_run(provider: Provider, cause: str) -> SetupError:
    return SetupError(
        f"provider {provider.name} cannot run here ({cause}). {_requirements(provider)}"
    )


def _requirements(provider: Provider) -> str:
    needs = f"It needs {provider.needs}; its packages install with: {install_command(provider)}"
    return ". ".join(
        filter(None, (needs, provider.otherwise, "To use the CPU, pass --provider cpu"))
    )


def check_precision(provider: Provider, precision: Precision) -> None:
    if precision != "float32" and precision not in provider.precisions:
        others = " or ".join(p.name for p in PROVIDERS.values() if precision in p.precisions)
        raise ModelError(
            f"precision {precision} needs the provider {others}, not {provider.name}; use float32"
        )
    if precision == "bfloat16" and not has_bfloat16():
        raise ModelError(
            "precision bfloat16 needs a processor with AVX512-BF16 or AMX; use float32"
        )
