# export-format: compressed-tensors
metadata: {recipe_type: ptq, description: 'Chosen by --recipe auto for vLLM on h100: groups of layers: 12 w4a16, and the KV cache; 323.6KB, at a KL of about 0.0014.'}
quantize:
  algorithm: max
  quant_cfg:
    - {quantizer_name: '*', enable: false}
    - {quantizer_name: model.layers.0.mlp.down_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.0.mlp.gate_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.0.mlp.up_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.0.self_attn.k_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.0.self_attn.q_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.0.self_attn.v_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.0.self_attn.o_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.1.mlp.down_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.1.mlp.gate_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.1.mlp.up_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.1.self_attn.k_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.1.self_attn.q_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.1.self_attn.v_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.1.self_attn.o_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.2.mlp.down_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.2.mlp.gate_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.2.mlp.up_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.2.self_attn.k_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.2.self_attn.q_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.2.self_attn.v_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: model.layers.2.self_attn.o_proj.weight_quantizer, cfg: {num_bits: 4, block_sizes: {-1: 128, type: static}}, enable: true}
    - {quantizer_name: '*[kv]_bmm_quantizer', enable: false}
    - {quantizer_name: '*[kv]_bmm_quantizer', cfg: {num_bits: e4m3, axis: null, use_constant_amax: true}, enable: true}
