import copy
import warnings

import pytest
import torch
from torch import nn

import foretune
from foretune.kernels import backends
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.factory import forget_plans
from foretune.kernels.problem import Problem
from support.beside_torch import LOSS, MODULES, WIDTH, on_our_kernels, quarters

X, TARGET = quarters(6, WIDTH), torch.tensor([0, 7, 2, -100, 2, 5])
ROW_MODULES = [LOSS, *(s for s in MODULES if s.name.endswith(("Norm", "Softmax")))]
every_row_module = pytest.mark.parametrize("subject", ROW_MODULES, ids=lambda subject: subject.name)


@pytest.fixture
def launches():
    with on_our_kernels() as counts:
        yield counts


def patched(module):
    ours = copy.deepcopy(module)
    assert foretune.patch(ours).swapped
    return ours


def trained(module, x=X, *rest):
    result = module(x := x.clone().requires_grad_(), *rest)
    return result, torch.autograd.grad(result, [x, *module.parameters()], quarters(*result.shape, seed=3) + 4)


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"reduction": "none"}, {"reduce": False}])
@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_loss_runs_our_kernels(options, launches):
    plain, target = nn.CrossEntropyLoss(ignore_index=2, **options), TARGET.clamp(min=0)
    torch.testing.assert_close(trained(patched(plain), X, target), trained(plain, X, target))
    assert launches == {"cross_entropy": 1, "cross_entropy_backward": 1}


@pytest.mark.parametrize(
    ("plain", "arguments"),
    [
        (nn.CrossEntropyLoss(torch.arange(1.0, WIDTH + 1)), (X, TARGET)),
        (nn.CrossEntropyLoss(label_smoothing=0.1), (X, TARGET)),
        (nn.CrossEntropyLoss(), (X, X.flip(0).softmax(1))),
        (nn.CrossEntropyLoss(), (X.t()[None], TARGET[None])),
        (nn.CrossEntropyLoss(), (X[0], TARGET[0])),
        (nn.Softmax(0), (X,)),
        (nn.LayerNorm(WIDTH), (X.bfloat16(),)),
    ],
)
def test_call_that_no_kernel_covers_is_torchs_to_the_bit(plain, arguments, launches):
    torch.testing.assert_close(trained(patched(plain), *arguments), trained(plain, *arguments), rtol=0, atol=0)
    assert not launches


@pytest.mark.parametrize(("owner", "name"), [(nn.functional, "cross_entropy"), (nn.CrossEntropyLoss, "forward")])
def test_loss_gives_way_to_a_replacement(owner, name, monkeypatch):
    ours = patched(nn.CrossEntropyLoss())
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: "replaced")
    assert ours(X, TARGET) == "replaced"


@pytest.mark.parametrize("kind", [nn.Softmax, nn.LogSoftmax])
@pytest.mark.parametrize("x", [X, X.view(2, 3, WIDTH)])
def test_softmax_with_no_dim_takes_torchs_and_gives_its_warning(kind, x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(patched(kind())(x), kind()(x))
    ours, torchs = [(warning.category, str(warning.message), warning.filename) for warning in caught]
    assert ours == torchs


@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_with_a_padding_mask_keeps_its_nested_fast_path(norm_first, launches):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True, norm_first=norm_first)
    plain = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).eval()
    x, mask = X.view(2, 3, WIDTH), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        assert torch.equal(patched(plain)(x, src_key_padding_mask=mask), plain(x, src_key_padding_mask=mask))
    assert not launches


def save(folder, op, shape, config=None):
    config = config or foretune.get_kernel(op, torch.float32, shape, device="cpu").config.as_dict()
    model = backends.backend_named("cpu").identify(torch.device("cpu"))
    save_entries(folder, model, [Entry(Problem(op, "float32", shape), config)])
    forget_plans()


@every_row_module
def test_strict_module_with_no_entry_raises(subject):
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError):
        subject.build()[0](X)


def test_strict_backward_pass_raises_where_only_the_forward_op_was_tuned(launches, config_dir):
    save(config_dir, "softmax", (6, WIDTH))
    with foretune.mode("strict"):
        result = foretune.nn.Softmax(-1)(X.clone().requires_grad_())
    with pytest.raises(foretune.NotTunedError, match="softmax_backward"):
        result.sum().backward()
