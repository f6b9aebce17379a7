# Sentence compression without references (Ghalandari et al. 2022): an encoder learns which words
# to keep, so that the result is fluent, means the same, and is about 11 tokens long.
#
#   python cli.py fit --config configs/compress.yaml --data.path my_sentences.txt
module: SCSTPolicy
seed_everything: 0
val_every: 50
save_every: 150

model:
  pretrained: distilbert/distilroberta-base # an encoder, so the policy selects words
  max_prompt_tokens: 128
  rewards:
    # Without as_sentence, the last word would be kept just for its full stop.
    - { reward: masked_fluency, name: fluency, model: distilbert/distilroberta-base, as_sentence: true, weight: 0.7 }
    - { reward: similarity, model: sentence-transformers/all-MiniLM-L6-v2 }
    - { reward: length, target: 10.3, sigma: 4.4, unit: tokens } # the other rewards pull it up by about one
    # Pairs of words shared with the source. It keeps phrases whole, articles included.
    - { reward: rouge, name: phrases, column: null, variant: rouge2, stem: false, weight: 0.3 }
  mix: mean
  num_samples: 24 # one forward pass gives them all
  baseline: greedy
  aggregate: max # learn from each sentence's best sample alone
  kl_coef: 0.0
  reference: false # the head starts at random, so there is nothing to stay close to
  val_greedy: true
  lr: 2.0e-5
  schedule: linear

data:
  path: shipped:news_sentences # model-written
  batch_size: 4 # sentences per iteration, over all devices
  val_size: 128 # sentences held out, but at most a fifth of them

trainer:
  max_steps: 450
