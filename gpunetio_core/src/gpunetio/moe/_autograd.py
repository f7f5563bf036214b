"""PyTorch's gradients. The backward pass of a dispatch is a combine, and that of a combine a repeated dispatch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpunetio._errors import UsageError
from gpunetio.moe._combining import CombineForm, Terms
from gpunetio.moe._dispatching import DispatchForm, Inputs
from gpunetio.moe._results import FIXED, Dispatched, Pending

NO_GRAD = "Call it under torch.no_grad(), or detach its arguments."


class Exchanged(torch.autograd.Function):
    """Makes a result that a kernel fills an output of `inputs`."""

    @staticmethod
    def forward(ctx: Any, made: list[Any], backward: Callable[..., Sequence[Any]], saved: int, *inputs: Any) -> Any:
        ctx.gradients = backward
        ctx.save_for_backward(*inputs[:saved])
        return made[0]

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        gradients = ctx.gradients(grad.contiguous(), *ctx.saved_tensors)
        wanted = ctx.needs_input_grad[3:]
        return None, None, None, *(one if needs else None for one, needs in zip(gradients, wanted, strict=True))


def dispatch(exchange: Any, form: DispatchForm, given: Inputs, split: bool, stream: object) -> Any:
    if form.layout == FIXED or form.cast:
        raise UsageError(f"Only a dispatch with compact=True and no fp8 has a gradient. {NO_GRAD}")

    def track(got: Dispatched) -> None:
        route, rows = got.route(), got._rows

        def of_tokens(grad: Any) -> Sequence[Any]:
            return [_run(exchange, exchange.combine, grad, route)]

        def of_weights(grad: Any) -> Sequence[Any]:
            return [_run(exchange, exchange.combine, None, route, extras=grad.where(route.rows >= 0, 0))]

        with torch.enable_grad():
            got._made = rows._replace(tokens=Exchanged.apply([rows.tokens], of_tokens, 0, given.x))
            if given.weights is not None:
                got._weights = Exchanged.apply([route.weights.detach()], of_weights, 0, given.weights)

    def attach(got: Dispatched) -> Dispatched:
        got._track = track
        return got

    return _then(form.start(given, split, stream), attach)


def combine(exchange: Any, form: CombineForm, given: Terms, got: Dispatched, split: bool, stream: object) -> Any:
    if got._form.layout == FIXED:
        raise UsageError(f"Only the combine of a dispatch with compact=True has a gradient. {NO_GRAD}")
    if given.out is not None or given.extras is not None:
        raise UsageError(f"A combine with out= or extras= has no gradient. {NO_GRAD}")
    route = got.route()

    def backward(grad: Any, y: Any = None, weights: Any = None) -> Sequence[Any]:
        back = _run(exchange, exchange.repeat, grad, route, weights=None if form.by_rank else weights)
        if weights is None:
            return back.tokens, None, grad, grad
        # A row's weight is the sum of its choices'. A choice of another rank's expert gets a row past the last.
        rows, here = back.rows.long().remainder(len(y) + 1), weights if form.by_rank else back.weights
        factors = here.new_zeros(len(y) + 1).index_add_(0, rows.view(-1), here.view(-1))
        products = torch.cat([(back.tokens.float() * y).sum(1), factors.new_zeros(1)])[rows]
        of_weights = products if form.by_rank else _run(exchange, exchange.combine, None, route, extras=products)
        return (back.tokens * factors[:-1, None]).to(y.dtype), of_weights, grad, grad

    def attach(out: Any) -> Any:
        with torch.enable_grad():
            return Exchanged.apply([out], backward, 2 * (given.weights is not None), y, given.weights, *given[3:5])

    y = given.y.clone() if given.y is got._outputs else given.y  # a later dispatch's outputs lie there
    return _then(form.start(given, got, split, stream), attach)


def _then(result: Any, attach: Callable[[Any], Any]) -> Any:
    if not isinstance(result, Pending):
        return attach(result)
    receive = result._receive
    assert receive
    result._receive = lambda stream: attach(receive(stream))
    return result


def _run(exchange: Any, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The next step of the pass uses the result at once, whichever ranks of `Team.local` have made the call."""
    if arguments[1].counts.is_cuda:
        return call(*arguments, **keywords, stream=torch.cuda.current_stream())
    result = call(*arguments, **keywords)
    exchange.launch.wait()
    return result
