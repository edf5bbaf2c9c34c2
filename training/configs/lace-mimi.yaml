# Kyutai's Mimi, taught to decode merged frames. The batch is per process.
model: kyutai/mimi
output_dir: runs/lace-mimi
steps: 20000

# The semantic layer keeps its meaning only while it, its projections and the encoder stay as they are.
freeze: [encoder, semantic, codebooks.0]

config:
  codebook_decay: 0.9999 # At 12.5 frames a second, a batch meets few of a layer's 2,048 codes.

data:
  source: mythicinfinity/libritts
  batch_size: 16
  seconds: 2.0
  workers: 4

draw:
  rates: [0.4, 1.0]
  prices: [0.03, 0.4]
  price_share: 0.3
  depths: [4, 8, 8, 10, 12, 16, 16, 20, 32]
  every_layer: false

discriminator:
  name: encodec

# Mimi does not keep the waveform's phase, so no term compares samples.
losses:
  mel_loss: 45.0
  adversarial_loss: 1.0
  feature_matching_loss: 2.0
  commitment_loss: 1.0

optimizer:
  name: adam
  learning_rate: 2.0e-5
  betas: [0.5, 0.9]
  warmup_steps: 20
  cooldown: 0.3
  max_grad_norm: 1.0

validate_every: 1000
save_every: 1000
