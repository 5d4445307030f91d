"""Print constraints.txt for the packages of this environment."""

from importlib.metadata import Distribution, distributions

from packaging.specifiers import SpecifierSet

_PYTHONS = ("3.10", "3.11", "3.12", "3.13")


def _pin(package: Distribution) -> str:
    # A local label such as +cpu exists only on some indexes.
    pin = f"{package.name}=={package.version.partition('+')[0]}"
    supported = SpecifierSet(",".join(package.metadata.get_all("Requires-Python") or ()))
    oldest = next(python for python in _PYTHONS if f"{python}.99" in supported)
    return pin if oldest == _PYTHONS[0] else f'{pin}; python_version >= "{oldest}"'


if __name__ == "__main__":
    packages = [p for p in distributions() if p.name not in ("trtllm-sidecar", "pip", "setuptools")]
    print("\n".join(sorted(map(_pin, packages), key=str.lower)))
