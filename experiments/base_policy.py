"""The embedded base policy. `make base-models` trains it and puts it in the package.

zen-cot pretrain --config=base_policy --workdir=runs/base_policy
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config, optimizer


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "seed": 0,
            "steps": 10_000,
            "problems": 192,
            "rows": 128,
            "width": 192,
            "checkpoint_seconds": 300.0,
            "optimizer": optimizer("muon", 4e-3, 50, weight_decay=0.05),
            "corpus": default_config().data.synthetic,
            "decoder": {
                # Its QKV bias lets a head attend by offset alone; qwen3 learnt lookups far later.
                "family": "qwen2",
                "width": 128,
                "layers": 4,
                "heads": 4,
                "kv_heads": 2,
                "head_dim": 32,
                "mlp_width": 256,
                "rope_theta": 1e5,
                "tied_embeddings": True,
            },
        }
    ).lock()
