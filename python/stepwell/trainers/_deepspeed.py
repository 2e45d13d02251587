"""DeepSpeed under Accelerate. It clips, scales and steps by itself, so our optimizer only has to
stay in place: with offload, Accelerate would otherwise swap in DeepSpeed's own."""

import os
from typing import Any

from stepwell import _threads
from stepwell.trainers import _joining
from stepwell.trainers._mixins import Mixin, mix_in


class _AcceleratorMixin(Mixin):
    _stepwell_options: dict[str, Any]

    def prepare(self, *objects: Any, **keywords: Any) -> Any:
        config = self.deepspeed_plugin.deepspeed_config
        offload = config.get("zero_optimization", {}).get("offload_optimizer") or {}
        for control in _joining.ours_among([o for o in objects if hasattr(o, "param_groups")]):
            control.configure(self._stepwell_options)
            control.check_for_partitions()
            control.adopt_loaded_tensors()
            config["zero_force_ds_cpu_optimizer"] = False
            if offload.get("device") == "cpu":
                _threads.use_share_of_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        return super().prepare(*objects, **keywords)


def attach(accelerator: Any, options: dict[str, Any]) -> None:
    config = accelerator.deepspeed_plugin.deepspeed_config
    if "optimizer" in config:
        raise ValueError('attach: remove "optimizer" from the config, or DeepSpeed builds its own')
    if (config.get("zero_optimization", {}).get("offload_optimizer") or {}).get("device") == "nvme":
        raise ValueError('attach: DeepSpeed cannot swap our state to NVMe; offload it to "cpu"')
    if accelerator._optimizers and not isinstance(accelerator, _AcceleratorMixin):
        raise ValueError("attach: under DeepSpeed, call it before prepare()")
    mix_in(accelerator, _AcceleratorMixin)
    accelerator._stepwell_options = options
