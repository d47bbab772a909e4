"""Values of PYTORCH_CUDA_ALLOC_CONF just inside and just outside each limit that torch checks."""

COMMON = [
    "expandable_segments:True",
    "expandable_segments:true",
    "expandable_segments=True",
    "max_split_size_mb:19",
    "max_split_size_mb:128MB, garbage_collection_threshold:0.8,",
    "no_such_key:1",
]
RARE = [
    "",
    "expandable_segments",
    "expandable_segments:1",
    ",expandable_segments:True",
    "expandable_segments:True,,max_split_size_mb:64",
    "max_split_size_mb:20",
    "max_split_size_mb:-1",
    "max_split_size_mb:abc",
    "max_split_size_mb:128;expandable_segments:True",
    "max_split_size_mb:128 expandable_segments:True",
    "garbage_collection_threshold:1.0",
    "per_process_memory_fraction:1.0",
    "per_process_memory_fraction:1.5",
    "backend:native",
    "backend:async",
    "roundup_power2_divisions:3",
    "roundup_power2_divisions:[256:1,512:2,>:4],pinned_num_register_threads:8",
    "large_segment_size_mb:12,max_split_size_mb:16",
]


def is_accepted(box, value):
    report = box.check("--assume-gpus", 1, env={"PYTORCH_CUDA_ALLOC_CONF": value})
    return "invalid-allocator-settings" not in report["codes"]
