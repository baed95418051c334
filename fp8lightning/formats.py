"""Refusing what another release stored in a format that this one cannot read."""


def check_version(what: str, found: object, current: int) -> None:
    if found != current:
        raise ValueError(
            f"{what} has format version {found}, and this fp8lightning reads version {current}. "
            "Install the release that saved it."
        )
