# Kyutai's Mimi, whose decoder learns to make of merged frames what it made of plain ones. The batch is per process.
model: kyutai/mimi
output_dir: runs/lace-mimi
steps: 20000

# The semantic layer keeps its meaning only while the encoder, `semantic` and `codebooks.0` stay as they are. With the
# rest of the quantizer frozen too, the tokens remain Mimi's. `decoder.1` is the convolutions, which the loss skips.
freeze: [encoder, semantic, acoustic, codebooks, decoder.1]

config:
  codebook_decay: 0.9999 # If you thaw them: at 12.5 frames a second, a batch meets few of a layer's 2,048 codes.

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

losses:
  teacher_loss: 1.0

optimizer:
  name: adam
  learning_rate: 2.0e-5
  betas: [0.9, 0.99]
  warmup_steps: 20
  cooldown: 0.5
  max_grad_norm: 1.0

validate_every: 1000
save_every: 1000
