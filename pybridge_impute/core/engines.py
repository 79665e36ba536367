"""Selection of the engine, R or Python, and the fallback from one to the other."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol, Self

from ..errors import ParameterError, RPackageError, SetupError
from ..r.runtime import disable_setup_retries


class NeedsR(ParameterError):
    """The Python engine does not implement the option or method named by `feature`."""

    def __init__(self, feature: str) -> None:
        super().__init__(feature)
        self.what = feature

    def __str__(self) -> str:
        return f'The Python engine lacks {self.what}. Use engine="r".'


class _Configurable(Protocol):
    def with_parameters(self, **changes: Any) -> Self: ...


class EngineSelector[M: _Configurable]:
    """The engine to try next for a method that has a single engine.

    A driver repeats ``with selector.attempt():`` until the block returns or an error propagates.

    Attributes
    ----------
    method : Method
        The method, configured for the current engine.
    warnings : list of str
        Why the preferred engine was not used. The driver adds them to the notes.
    """

    def __init__(self, method: M) -> None:
        self.method = method
        self.warnings: list[str] = []

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Run a block on the current engine. Errors propagate, as there is no fallback."""
        yield


class FallbackEngineSelector[M: _Configurable](EngineSelector[M]):
    """The engine to try next for a method that has both engines.

    With `engine` None the order is R, then Python. With "auto" it is Python, then R. An explicit
    "r" or "python" has no fallback.
    """

    def __init__(self, method: M, method_name: str, engine: str | None) -> None:
        first = {None: "r", "auto": "python"}.get(engine)
        super().__init__(method if first is None else method.with_parameters(engine=first))
        self._method_name, self._engine = method_name, engine
        self._first_error: Exception | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Run a block. If its engine is unusable, suppress the error and select the fallback."""
        first_error = self._first_error
        is_r_optional = self._engine is None and first_error is None
        try:
            with disable_setup_retries() if is_r_optional else nullcontext():
                yield
        except NeedsR as error:
            if self._engine == "auto" and first_error is None:
                self._fall_back_to("r", error)
            elif self._engine is None and first_error is not None:
                message = f"{first_error}\nThe Python engine lacks {error.what}."
                raise _replace_message(first_error, message) from None
            else:
                raise
        except (SetupError, RPackageError) as error:
            if is_r_optional:
                cause = " ".join(str(error).split())
                self.warnings.append(
                    f"The Python engine ran, as R's {self._method_name} cannot be loaded. {cause}"
                )
                self._fall_back_to("python", error)
            elif self._engine in (None, "auto"):
                raise
            else:
                message = f'{error}\nOr use engine="python", which needs no R.'
                raise _replace_message(error, message) from None

    def _fall_back_to(self, engine: str, error: Exception) -> None:
        self.method, self._first_error = self.method.with_parameters(engine=engine), error


def _replace_message(error: Exception, message: str) -> Exception:
    """Return an error with the type and attributes of `error`, such as ``packages``."""
    replacement = type(error)(message)
    vars(replacement).update(vars(error))
    return replacement
