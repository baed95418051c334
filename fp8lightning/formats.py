"""Refusing what another release stored in a format that this one cannot read."""


def check_version(what: str, found: object, *readable: int) -> None:
    if found not in readable:
        raise ValueError(
            f"{what} has format version {found}, and this fp8lightning reads version "
            f"{' or '.join(map(str, readable))}. Install the release that saved it."
        )
