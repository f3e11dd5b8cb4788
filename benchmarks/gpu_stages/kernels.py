"""Where one warm batch spends its time: launches, the busy fraction and the largest kernels."""

import re
from functools import partial

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpu_stages.workloads import DEFAULT, PAPER, create_images, release_memory, time_call

KERNEL_COUNT = 10
_BOILERPLATE = re.compile(r"void |\w+::|\(anonymous namespace\)::|TensorIterator\w*&?")


def profile_attacks(options):
    for workload in (DEFAULT, PAPER):
        release_memory()
        profile_batch(workload, options)


def profile_batch(workload, options):
    """Profile the default batch size. On a CPU, operators stand in for kernels."""
    attack = workload.create_attack(options)
    image_count = min(options.images, attack.get_batch_size(workload.image_size))
    craft_batch = partial(attack, *create_images(image_count, workload.image_size))
    craft_batch()
    seconds = time_call(craft_batch, options.device)  # the profiler would slow the host
    is_cuda = options.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU]) as trace:
        time_call(craft_batch, options.device)
    kernels = [
        ((event.self_device_time_total if is_cuda else event.self_cpu_time_total) / 1e6, event)
        for event in trace.key_averages()
        if not is_cuda or event.device_type == DeviceType.CUDA
    ]
    kernels.sort(key=lambda kernel: -kernel[0])
    busy_seconds = sum(kernel_seconds for kernel_seconds, _ in kernels)
    print(
        f"{workload.title}, {image_count} images: {seconds:.2f} s,"
        f" {sum(event.count for _, event in kernels):,} launches,"
        f" device busy {busy_seconds / seconds:.0%}"
    )
    for kernel_seconds, event in kernels[:KERNEL_COUNT]:
        name = _BOILERPLATE.sub("", event.key)[:110]
        print(f"  {kernel_seconds / busy_seconds:5.1%} {event.count:6} × {name}")
