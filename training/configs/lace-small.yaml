# The second stage of lace-small: gentler, with more of the deep layers, and it learns where texture is needed.
base: lace-small-1.yaml
output_dir: runs/lace-small
steps: 2450
seed: 1
grow_from: runs/lace-small-1/checkpoint-1500/model

config:
  backbone_config:
    noise_bands: 16
    envelope_weight: 0.3

data:
  sounds: {replace: 0.18, background: 0.06, talker: 0.02, room: 0.03}

draw:
  depths: [4, 6, 8, 11, 12, 14, 17, 20, 22, 24, 24, 24, 24, 26, 28, 32]
  depth_per_item: true
  prices: [2.5, 12]
  price_share: 0.1

losses:
  quantization_error: 0.3

optimizer:
  learning_rate: 1.2e-3
  cooldown: 0.9
