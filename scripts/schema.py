"""Keep the OpenEngine schema, its pins and its stubs in step.

generate           rewrite the stubs and both pins from proto/
check              fail if a stub or a pin is stale
compare CHECKOUT   show that an upstream checkout has the same wire facts
"""

import argparse
import difflib
import hashlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import descriptor_pb2

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("openengine/v1")
Field = descriptor_pb2.FieldDescriptorProto


def protoc(tree: Path, *options: str) -> None:
    sources = sorted(str(path) for path in (tree / PACKAGE).glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{tree}", *options, *sources]
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"protoc could not compile {tree / PACKAGE}")


def enum_facts(scope: str, enum: descriptor_pb2.EnumDescriptorProto) -> Iterator[str]:
    for value in enum.value:
        yield f"enum {scope}.{enum.name} {value.number} {value.name}"


def message_facts(scope: str, message: descriptor_pb2.DescriptorProto) -> Iterator[str]:
    name = f"{scope}.{message.name}"
    yield f"message {name}"
    for field in message.field:
        if field.proto3_optional:
            presence = "optional"
        elif field.HasField("oneof_index"):
            presence = f"oneof {message.oneof_decl[field.oneof_index].name}"
        else:
            presence = "repeated" if field.label == Field.LABEL_REPEATED else "plain"
        kind = field.type_name or Field.Type.Name(field.type)
        yield f"field {name} {field.number} {field.name} {kind} {presence}"
    for nested in message.nested_type:
        yield from message_facts(name, nested)
    for enum in message.enum_type:
        yield from enum_facts(name, enum)


def wire_facts(tree: Path) -> list[str]:
    """All that a peer can observe of a schema. Comments, order and layout do not count."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, "descriptors")
        protoc(tree, f"--descriptor_set_out={compiled}")
        files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    facts: list[str] = []
    for file in files:
        facts.append(f"file {file.name} {file.syntax}")
        for enum in file.enum_type:
            facts += enum_facts(file.package, enum)
        for message in file.message_type:
            facts += message_facts(file.package, message)
        for service in file.service:
            facts += (
                f"rpc {file.package}.{service.name}/{rpc.name} {rpc.input_type} {rpc.output_type} "
                f"client_streaming={rpc.client_streaming} server_streaming={rpc.server_streaming}"
                for rpc in service.method
            )
    return sorted(facts)


def fingerprint(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


def stubs(tree: Path) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        protoc(tree, *(f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")))
        for path in sorted(Path(folder, PACKAGE).iterdir()):
            text = path.read_text()
            if path.name.endswith("_grpc.py") and "Servicer" not in text:
                continue
            # TensorRT-LLM's image has a top-level `openengine` package that ours must not shadow.
            text = re.sub(r"^from openengine\.", "from sidecar.openengine.", text, flags=re.M)
            text = re.sub(r"'(openengine\.v1\.\w+_pb2)'", r"'sidecar.\1'", text)
            yield path.name, text


def derived_files(root: Path) -> dict[Path, str]:
    tree = root / "proto"
    files = {root / "src/sidecar" / PACKAGE / name: text for name, text in stubs(tree)}
    files[tree / "SHA256SUMS"] = "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(tree)}\n"
        for path in sorted((tree / PACKAGE).glob("*.proto"))
    )
    files[tree / "WIRE_FINGERPRINT"] = fingerprint(wire_facts(tree)) + "\n"
    return files


def check(root: Path) -> None:
    stale = [
        str(path.relative_to(root))
        for path, text in derived_files(root).items()
        if not path.exists() or path.read_text() != text
    ]
    if stale:
        sys.exit(f"stale: {', '.join(stale)}. Run `make stubs`.")


def compare(root: Path, checkout: Path) -> None:
    tree = next((t for t in (checkout / "proto", checkout) if (t / PACKAGE).is_dir()), None)
    if tree is None:
        sys.exit(f"{checkout} has no {PACKAGE} or proto/{PACKAGE}. Name an OpenEngine checkout.")
    ours, theirs = wire_facts(root / "proto"), wire_facts(tree)
    if ours != theirs:
        sys.exit("\n".join(difflib.unified_diff(ours, theirs, "ours", str(tree), n=0, lineterm="")))
    print(f"wire-identical: {len(ours)} facts, fingerprint {fingerprint(ours)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", type=Path, default=ROOT, help="the project's folder")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("generate")
    commands.add_parser("check")
    commands.add_parser("compare").add_argument("checkout", type=Path)
    args = parser.parse_args()
    if args.command == "generate":
        for path, text in derived_files(args.root).items():
            path.write_text(text)
    elif args.command == "check":
        check(args.root)
    else:
        compare(args.root, args.checkout)


if __name__ == "__main__":
    main()
