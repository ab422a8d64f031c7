"""The vLLM plug-in. vLLM streams a checkpoint's tensors to our readers, and calls the layers that they build.

Only `plugin`, `chooser` and `methods` import vLLM.
"""

RENAMED_PARTS = {"rms_norm.weight": "rms_norm_weight", "tp_rank": "stored_tp_rank"}
"""vLLM's layers have no child for BitNet's norm, and a `tp_rank` of their own beside QTIP's."""
