"""A recurrent layer's page is opaque bytes, which vLLM's options can give another meaning at the same size."""

import dataclasses

import torch

from kvtier_workers import messages as m
from tests.with_vllm.layers import FULL, Recurrent
from tests.with_vllm.worker_rig import running_worker


@dataclasses.dataclass(frozen=True)
class Stated(Recurrent):
    shapes: tuple = ((4, 24), (16, 32))
    dtypes: tuple = (torch.bfloat16, torch.bfloat16)

    def describe(self, config):
        layer, own = super().describe(config), {"shapes": self.shapes, "dtypes": self.dtypes}
        if hasattr(layer, "spec"):
            return dataclasses.replace(layer, spec=dataclasses.replace(layer.spec, **own))
        return dataclasses.replace(layer, **own)  # vLLM 0.32


def test_states_of_other_dtypes_or_shapes_have_another_namespace(tiny_model, tmp_path):
    def stored_as(layer):
        with running_worker(tiny_model, tmp_path, False, 100, {"layers": [layer, FULL]}) as worker:
            return worker.heard(m.CacheSpec)[0]

    other_dtype = Stated(dtypes=(torch.bfloat16, torch.float16))  # as with --mamba-ssm-cache-dtype
    transposed = Stated(shapes=((24, 4), (16, 32)))  # as with VLLM_SSM_CONV_STATE_LAYOUT
    first, again, *others = specs = [stored_as(layer) for layer in (Stated(), Stated(), other_dtype, transposed)]
    assert len({spec.block_bytes for spec in specs}) == 1
    assert again.namespace == first.namespace not in [spec.namespace for spec in others]
