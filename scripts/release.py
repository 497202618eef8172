"""Build the release archive for this system, with its SHA-256 beside it, and print its path."""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NOTICES = ("licence", "license", "copying", "notice", "unlicense")


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")


def build(target: str, profile: str) -> Path:
    if target.endswith("msvc"):
        # Otherwise it would need Visual C++'s runtime to be installed.
        os.environ["RUSTFLAGS"] = "-C target-feature=+crt-static"
    form = "--message-format=json-render-diagnostics"
    report = output("cargo", "build", "--locked", f"--profile={profile}", form)
    programs = (json.loads(line).get("executable") for line in report.splitlines())
    return next(Path(program) for program in programs if program)


def licences(packages: list[dict[str, Any]]) -> str:
    """What the licences of the crates in the binary ask to be passed on."""
    lines = output(
        "cargo", "tree", "--locked", "--package=siskin", "--edges=normal", "--prefix=none"
    )
    linked = {tuple(line.split()[:2]) for line in lines.splitlines()}
    sections = []
    for package in packages:
        name, version = package["name"], f"v{package['version']}"
        if package["source"] and (name, version) in linked:
            files = sorted(Path(package["manifest_path"]).parent.iterdir())
            notices = [it for it in files if it.is_file() and it.name.lower().startswith(NOTICES)]
            texts = [it.read_text(encoding="utf-8", errors="replace") for it in notices]
            heading = f"{'=' * 79}\n{name} {version}: {package['license']}"
            sections.append("\n\n".join([heading, *package["authors"], *texts]))
    return "\n\n".join(sections)


def build_wheel(dist: Path, notices: str, profile: str) -> Path:
    data = ROOT / "target/dist/wheel.data"
    folder = data / "data/share/doc/siskin"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "THIRD-PARTY.txt").write_text(notices, encoding="utf-8")
    output("maturin", "build", "--locked", f"--profile={profile}", f"--out={dist}")
    shutil.rmtree(data)
    return max(dist.glob("*.whl"), key=lambda wheel: wheel.stat().st_mtime)


def announce(file: Path) -> None:
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    Path(f"{file}.sha256").write_bytes(f"{digest}  {file.name}\n".encode())
    print(file)


def main(wheel: bool, profile: str) -> None:
    target = re.findall(r"^host: (\S+)", output("rustc", "-vV"), re.MULTILINE)[0]
    program = build(target, profile)
    metadata = json.loads(
        output("cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={target}")
    )
    version = next(it["version"] for it in metadata["packages"] if it["name"] == "siskin")

    folder = Path(metadata["target_directory"]) / "dist" / f"siskin-{version}-{target}"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", folder / "docs")
    for file in [program, ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "LICENSE"]:
        shutil.copy(file, folder)
    notices = licences(metadata["packages"])
    (folder / "THIRD-PARTY.txt").write_text(notices, encoding="utf-8")

    form = "zip" if "windows" in target else "gztar"
    archive = Path(shutil.make_archive(str(folder), form, folder.parent, folder.name))
    shutil.rmtree(folder)
    announce(archive)
    if wheel:
        announce(build_wheel(folder.parent, notices, profile))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", action="store_true", help="also build the wheel, with maturin")
    parser.add_argument("--profile", default="release", help="Cargo's, such as dev for a trial")
    main(**vars(parser.parse_args()))
