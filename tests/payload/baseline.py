"""Stock ModelOpt in one process, with its ordinary loop, on the token batches that the payload would use.

It takes the payload's flags, and needs `clusterq_ptq` to be importable:

    python tests/payload/baseline.py --model M --dataset calib.jsonl --calib-size 16 --seq-len 128 \
        --export-dir expected --device cpu

Only the samples and the recipe's configuration come from the payload.
"""

import sys

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from clusterq_ptq.data.samples import draw_rows, load_tokenizer, make_samples
from clusterq_ptq.recipe import resolve_recipe
from clusterq_ptq.sources.locate import locate
from clusterq_ptq.spec.options import parse_options
from clusterq_ptq.spec.source.files import path_of


@torch.no_grad()
def calibrate_stock(options):
    folder = path_of(locate(options).parts.weights)
    samples = make_samples(draw_rows(options), load_tokenizer(folder, options.trust_remote_code), options)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    auto_class = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    model = auto_class.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    model.to(options.device)

    def forward_loop(_):
        for rows in samples.batches:
            model(input_ids=torch.tensor(rows, device=options.device), use_cache=False)

    mtq.quantize(
        model, resolve_recipe(options.recipe, options.kv_cache, options.skip_layers).config, forward_loop
    )
    return model, samples


def export_stock(argv):
    options = parse_options(argv)
    export_hf_checkpoint(calibrate_stock(options)[0], export_dir=options.export_dir)


if __name__ == "__main__":
    export_stock(sys.argv[1:])
