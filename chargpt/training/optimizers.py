"""AdamW and Muon behind one small class, and torch's optimizers behind the same.

torch.optim's classes import the compiler on first use, which takes as long as a quick run's
first hundred steps. Its functional AdamW does not.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from chargpt.errors import UserError
from chargpt.model import HashTables
from chargpt.settings import OptimizerSettings

# The quintic iteration from Keller Jordan's Muon: it drives every singular value to about 1.
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
FEW_PRODUCTS = 1_500_000  # under this, a CPU takes longer to start bfloat16 than to finish float32
SHIFT_LR_SCALE = 12.0  # token shift's shares start at 0 and have to travel to about 1
NGRAM_LR_SCALE = 6.0
NUMBER = "/number"  # ends the name of a plain number that is saved as a tensor


def table_decay(fade: float, learning_rate: float, steps: int, steps_per_pass: float) -> float:
    """The weight decay by which a table's row shrinks e ** (fade * passes) times in one pass.

    A row that lasts until its text comes round again has memorised it.
    """
    passes = steps / steps_per_pass
    each_step = min(fade * passes / steps_per_pass, 0.5)
    return each_step / (NGRAM_LR_SCALE * learning_rate) if each_step and learning_rate else 0.0


def orthogonalise(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[N, rows, columns]: roughly the nearest orthogonal matrix to each."""
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    tall, (a, b, c) = x.size(1) > x.size(2), NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = x @ factor if tall else factor @ x
    return x


class Optimizer:
    """Each kind of weight has its own rate and decay. All but the hidden matrices take AdamW."""

    matrix_rule = "adamw"

    def __init__(
        self, model: nn.Module, config: OptimizerSettings, dtype: torch.dtype = torch.float32
    ) -> None:
        self.config, self.lr_factor = config, 1.0  # the latest step's
        self.found_inf: Tensor | None = None  # float16 only: where true, the step is skipped
        self.muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self.names: dict[Tensor, str] = {
            p: name for name, p in model.named_parameters() if p.requires_grad
        }
        tables = {m.weight: m for m in model.modules() if isinstance(m, nn.Embedding)}
        linears = [m for m in model.modules() if isinstance(m, nn.Linear)]
        # Muon suits maps between hidden spaces: those inside a stack of layers.
        stacked = {m.weight for m in linears if self.names.get(m.weight, "").count(".") > 1}

        groups = defaultdict(list)
        for parameter, name in self.names.items():
            if isinstance(tables.get(parameter), HashTables):
                key = "adamw", NGRAM_LR_SCALE, config.ngram_weight_decay
            elif name.endswith("copier.evidence"):
                key = "adamw", NGRAM_LR_SCALE, 0.0
            elif parameter in tables:
                key = "adamw", config.embedding_lr_scale, 0.0
            elif name.endswith(("attention.shift.weight", "feed_forward.shift.weight")):
                key = "adamw", SHIFT_LR_SCALE, 0.0
            elif parameter in stacked and self.matrix_rule == "muon":
                key = "muon", config.muon_lr_scale, config.weight_decay
            else:
                key = "adamw", 1.0, config.weight_decay if parameter.ndim > 1 else 0.0
            groups[key].append(parameter)
        self.param_groups: list[dict[str, Any]] = [
            {"params": parameters, "rule": rule, "lr_scale": lr_scale, "weight_decay": decay}
            for (rule, lr_scale, decay), parameters in groups.items()
        ]
        self.state: dict[Tensor, dict[str, Any]] = {}
        self._begin()

    def _begin(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter] = {"momentum": torch.zeros_like(parameter)}
                if group["rule"] == "adamw":
                    state["square"] = torch.zeros_like(parameter)
                    # In float32, since bfloat16 stops counting at 256.
                    state["step"] = parameter.new_zeros((), dtype=torch.float32)

    def zero_grad(self) -> None:
        for parameter in self.names:
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr_factor: float = 1.0) -> None:
        """Move the weights, at this share of the peak learning rate."""
        self.lr_factor = lr_factor
        if self.found_inf is not None and self.found_inf.is_mps and self.found_inf:
            return  # before torch 2.13, fused AdamW ignores it there
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                rate = self.config.learning_rate * group["lr_scale"] * lr_factor
                update = self._muon if group["rule"] == "muon" else self._adamw
                update(parameters, rate, group["weight_decay"], self.found_inf)

    def _adamw(self, params: list[Any], rate: float, decay: float, skip: Tensor | None) -> None:
        states = [self.state[parameter] for parameter in params]
        adamw(
            params,
            [parameter.grad for parameter in params],
            exp_avgs=[state["momentum"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            found_inf=None if skip is None else skip.float(),
            amsgrad=False,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            lr=rate,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, params: list[Any], rate: float, decay: float, skip: Tensor | None) -> None:
        grads = [parameter.grad for parameter in params]
        momenta = [self.state[parameter]["momentum"] for parameter in params]
        if skip is not None:
            grads = [torch.where(skip, m, g) for m, g in zip(momenta, grads, strict=True)]
        torch._foreach_lerp_(momenta, grads, 1 - self.config.beta1)
        ahead = torch._foreach_lerp(grads, momenta, self.config.beta1)  # Nesterov momentum

        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised together
        for parameter, grad in zip(params, ahead, strict=True):
            by_shape[grad.shape].append((parameter, grad))
        for (rows, columns), members in by_shape.items():
            matrices, directions = map(list, zip(*members, strict=True))
            stack = torch.stack(directions)
            tiny = stack.is_cpu and stack.numel() * min(rows, columns) < FEW_PRODUCTS
            updates = orthogonalise(stack, torch.float32 if tiny else self.muon_dtype).float()
            shrink: Any = 1 - rate * decay
            if skip is not None:
                updates, shrink = updates * ~skip, torch.where(skip, 1.0, shrink)
            torch._foreach_mul_(matrices, shrink)
            torch._foreach_add_(
                matrices, updates.unbind(), alpha=-rate * max(1, rows / columns) ** 0.5
            )

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{self.names[parameter]}/{key}": tensor
            for parameter, state in self.state.items()
            for key, tensor in state.items()
        }

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """A weight that was not being trained when that was saved starts afresh."""
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved.get(name, tensor))


class AdamW(Optimizer):
    """AdamW for every weight."""


class Muon(Optimizer):
    """Muon for the hidden matrices: it steps along their momentum, made orthogonal."""

    matrix_rule = "muon"


MakeOptimizer = Callable[[nn.Module, OptimizerSettings, torch.dtype], Optimizer]


def choose_optimizer(name: str, table: Mapping[str, MakeOptimizer]) -> MakeOptimizer:
    if name not in table:
        raise UserError(
            f"optimizer must be one of {', '.join(table)}, not {name!r}. Another is one more line "
            "of OPTIMIZERS in train.py."
        )
    make: Any = table[name]
    is_torchs = isinstance(make, type) and issubclass(make, torch.optim.Optimizer)
    return from_torch(make) if is_torchs else make


def from_torch(kind: Callable[..., torch.optim.Optimizer], **options: Any) -> MakeOptimizer:
    """A line of OPTIMIZERS, for a class of torch.optim or one of your own."""

    def make(model: nn.Module, config: OptimizerSettings, _: torch.dtype) -> Optimizer:
        if options.keys() & {"lr", "weight_decay"}:
            raise UserError(
                f"The line for {config.optimizer} in train.py's OPTIMIZERS can't set lr or "
                "weight_decay, which are the run's. Pass --learning-rate or --weight-decay."
            )
        return TorchOptimizer(model, config, partial(kind, **options))

    return make


class TorchOptimizer(Optimizer):
    """Torch's rule in the place of AdamW's. The rates and the weight decay stay the run's."""

    def __init__(
        self,
        model: nn.Module,
        config: OptimizerSettings,
        make: Callable[..., torch.optim.Optimizer],
    ) -> None:
        self._make = make
        super().__init__(model, config)

    def _begin(self) -> None:
        groups = [{"params": group["params"], "weight_decay": 0.0} for group in self.param_groups]
        try:
            self.theirs = self._make(groups, lr=self.config.learning_rate)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The line for {self.config.optimizer} in train.py's OPTIMIZERS fails: {error}"
            ) from None

    def step(self, lr_factor: float = 1.0) -> None:
        self.lr_factor = lr_factor
        if self.found_inf:
            return
        for ours, theirs in zip(self.param_groups, self.theirs.param_groups, strict=True):
            theirs["lr"] = rate = self.config.learning_rate * ours["lr_scale"] * lr_factor
            for parameter in ours["params"]:
                if parameter.grad is not None:
                    parameter.detach().mul_(1 - rate * ours["weight_decay"])
        self.theirs.step()

    def state_dict(self) -> dict[str, Tensor]:
        saved = {"begun": torch.ones(())}  # some have no state, and their runs resume too
        for parameter, state in self.theirs.state.items():
            for key, value in state.items():
                name = f"{self.names[parameter]}/{key}"
                if isinstance(value, Tensor):
                    saved[name] = value
                elif isinstance(value, int | float):
                    saved[name + NUMBER] = torch.from_numpy(np.array(value))
                elif value is not None:
                    raise UserError(
                        f"{self.config.optimizer} keeps {key} as a {type(value).__name__}, and a "
                        "checkpoint holds only tensors and numbers. Make it one of those."
                    )
        return saved

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        in_order = (parameter for group in self.param_groups for parameter in group["params"])
        places = {self.names[parameter]: place for place, parameter in enumerate(in_order)}
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for name, tensor in saved.items():
            owner, _, key = name.partition("/")
            if owner in places:
                value = tensor.item() if key.endswith(NUMBER) else tensor
                state[places[owner]][key.removesuffix(NUMBER)] = value
        self.theirs.load_state_dict(self.theirs.state_dict() | {"state": state})
