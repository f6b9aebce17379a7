"""Every kernel and patch that exists for speed. `switch.py` decides which of them a model takes.

Path                                          Not taken for
Packing, with a shared prompt read once       ALiBi, sinks, chunked or linear attention, recurrent models
Continuous batching                           The same. They decode in waves over transformers' cache, or are read
                                              anew for each token.
Decoding by CUDA graphs                       FSDP; models whose code waits for the GPU
FlashAttention over each slot's own length    CPUs, fp32, soft-capped attention
A prompt's keys held once for its samples     GPUs, episodes, a window that a row outgrows
Merged and packed weights for decoding        GPUs; 16 bits, which would round an update away; models over 0.5B
C kernels for decoding's products, attention, GPUs, 16 bits, a machine with no C compiler that knows OpenMP; for
RMSNorm, gates and rotation (`native/`)       attention also a soft cap
A block's decoding step in one C call         The same; blocks other than Llama's, Mistral's, Qwen2's and Qwen3's
Other fp32 products through oneDNN            GPUs, 16 bits, CPUs without AVX-512
Products of up to 512 rows through C          GPUs, 16 bits, CPUs with AVX-512 or without AVX2, no C compiler
In-place LoRA; fused RMSNorm and gated MLP    Layers that compute something else in a trial; quantised layers; DoRA
The LM head fused with the log-softmax, or    Heads that do more than scale and soft-cap
with the divergence from a teacher
No mask for rows padded on the right          Models whose results change without one
A reward model's last MLP at one token        Encoders, gradient checkpointing
A tied embedding's gradient row by row        GPUs

Every model takes sampling by inverse CDF, the LM head on responses alone, fused AdamW and `mallopt`. Four patches stay
on without `fast_paths`, as memory or results depend on them: `recomputing`, `dequantizing`, `rotary`, and fp32 for
scalar heads, in `casting`.
"""
