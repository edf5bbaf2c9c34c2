# The paper's SoundStream.
base: paper-codec.yaml
model: espnet/libritts_soundstream24k
output_dir: runs/lace-soundstream

discriminator:
  name: soundstream

draw:
  depths: [2, 5, 10, 21, 32] # ESPnet's bandwidths of 2, 4, 8, 16 and 32 kbps.
  depth_per_item: false
