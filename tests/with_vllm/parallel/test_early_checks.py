"""Refusals that depend on the machine or on the model's built layers. They too come before any weight is read."""

import contextlib
import socket
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.worker.worker_base import WorkerBase

from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import locked
from kvtier.runtime.link import Link
from kvtier_workers import messages as m
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm import preflight
from kvtier_workers.vllm.worker import service
from tests.waiting import wait_for
from tests.with_vllm.layers import BLOCK, HYBRIDS
from tests.with_vllm.rig import layer_name, make_config

_IS_OLD = hasattr(specs, "FullAttentionSpec")  # vLLM 0.32
_SIZES = [("host", "60TiB", "of memory is free"), ("host", "64", "as in 64GiB"), ("disk", "500", "as in 500GiB")]


@pytest.mark.parametrize(("tier", "size", "message"), _SIZES)
def test_a_size_that_cannot_work_is_refused_before_vllm_starts(tiny_model, tmp_path, tier, size, message):
    options = {"data_dir": str(tmp_path), f"{tier}_cache": size}
    with pytest.raises(SetupError, match=f"^{tier}_cache .*{message}"):
        make_config(tiny_model, options)
    settings = WorkerSettings(engine="vllm", model=str(tiny_model), grpc_port=0, **options)
    with (
        mock.patch.object(service, "signal"),
        mock.patch.object(service, "find_model", side_effect=AssertionError),
        pytest.raises(SetupError, match=f"^--{tier}-cache .*{message}"),
    ):
        service.run_vllm_worker(settings)


def test_a_data_folder_in_use_is_refused_as_the_config_is_built_but_not_by_a_second_api_server(tiny_model, tmp_path):
    options = {"data_dir": str(tmp_path)}
    with locked(tmp_path):
        with pytest.raises(SetupError, match="in use by another kvtier"):
            make_config(tiny_model, options, _api_process_count=2, _api_process_rank=-1)
        make_config(tiny_model, options, _api_process_count=2, _api_process_rank=0)


def test_a_start_waits_for_the_tiers_of_a_killed_vllm_to_write_their_blocks(standalone, tiny_model, tmp_path):
    link = standalone().scheduler.connector._link
    tiers, folder = link._process, tmp_path / "data"
    (disk,) = tiers.children()

    def resume(*_):
        for process in (tiers, disk):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    with mock.patch.object(preflight.log, "warning", side_effect=resume) as warning:
        try:
            disk.suspend()  # it stands for a long write
            link._drop_link()
            wait_for(lambda: _is_marked(folder))
            tiers.suspend()
            make_config(tiny_model, {"data_dir": str(folder)})
        finally:
            resume()
    assert warning.called


def _is_marked(folder):
    return f":{folder.stat().st_ino} " in Path("/proc/locks").read_text()


def _unknown(config):
    shape = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float32}
    if _IS_OLD:
        return specs.RSWASpec(**shape, rswa_window=32)
    return managers.RSWAManager.layer_config(specs.AttentionSpec(**shape), rswa_window=32)


def load(config, describers):
    """As a rank does, up to the weights. It fails unless it comes to read them."""

    def build(vllm_config, **_):
        method = "get_kv_cache_spec" if _IS_OLD else "get_kv_cache_config"
        layers = {layer_name(number): SimpleNamespace(**{method: one}) for number, one in enumerate(describers)}
        vllm_config.compilation_config.static_forward_context.update(layers, experts=object())
        return torch.nn.Module()

    WorkerBase(vllm_config=config, local_rank=0, rank=0, distributed_init_method="")
    with (
        mock.patch.object(base_loader, "initialize_model", build),
        mock.patch.object(DefaultModelLoader, "load_weights", side_effect=EOFError),
        pytest.raises(EOFError),
    ):
        DefaultModelLoader(config.load_config).load_model(config, config.model_config)


def test_layers_that_can_be_stored_get_their_weights_as_do_any_without_the_connector(tiny_model, tmp_path):
    config = make_config(tiny_model, {"data_dir": str(tmp_path)})
    load(config, [layer.describe for layers in HYBRIDS.values() for layer in layers])
    config.kv_transfer_config = None
    load(config, [_unknown])


def test_an_unknown_kind_of_layer_is_refused_before_its_weights_and_the_worker_hears_why(tiny_model, tmp_path):
    path, reason = f"\0{tmp_path}"[:100], "keeps in a RSWAManager"
    config = make_config(tiny_model, {vm.WORKER_KEY: {"settings": {}, "socket": path, "host_pool": ""}})
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        with pytest.raises(SetupError, match=reason):
            load(config, [HYBRIDS["window"][0].describe, _unknown])
        link = Link(listener.accept()[0].detach(), vm.FromScheduler)
        (failed,) = link.receive()
        link.close()
    assert isinstance(failed, m.Failed) and reason in failed.reason


def test_a_model_that_attends_both_ways_is_refused_as_its_config_is_built(tiny_model, tmp_path):
    with pytest.raises(SetupError, match="no causal, decoder-only"):
        make_config(tiny_model, {"data_dir": str(tmp_path)}, runner="generate", hf_overrides={"is_causal": False})
