"""Throughput and peak memory beside torchattacks, each implementation at its best batch size."""

from functools import partial
from importlib.util import find_spec

import torch

from gpu_stages.workloads import DEFAULT, PAPER, create_images, release_memory, time_call
from sea_eval.attackers.runtime import devices


def time_paper_attack(options):
    compare_throughput(PAPER, "MIFGSM", options)


def time_default_attack(options):
    """torchattacks lacks this recipe, so its DI-TI-MI makes the same number of passes."""
    compare_throughput(DEFAULT, "TIFGSM", options)


def compare_throughput(workload, peer_method, options):
    print(f"{workload.title}, {options.images} images of {workload.image_size} pixels")
    images, labels = create_images(options.images, workload.image_size)
    factories = {"sea-eval": create_own_attack}
    if find_spec("torchattacks") and not options.no_peers:
        factories["torchattacks"] = partial(create_peer_attack, peer_method, False)
        factories["torchattacks, autocast"] = partial(create_peer_attack, peer_method, True)
    seconds = {}
    for name, create_attack in factories.items():
        release_memory()  # the device holds one implementation's weights at a time
        seconds[name] = time_best_batch_size(
            name, create_attack(workload, options), images, labels, options
        )
    for name in list(factories)[1:]:
        print(f"sea-eval has {seconds[name] / seconds['sea-eval']:.2f}× the throughput of {name}")


def time_best_batch_size(name, attack, images, labels, options):
    """Time one warm batch of each size, then return the seconds for all images at the best."""
    device, seconds_per_image = options.device, {}
    for batch_size in options.batch_sizes:
        craft_batch = partial(attack, images[:batch_size], labels[:batch_size], batch_size)
        try:
            cold_seconds = time_call(craft_batch, device)
            devices.reset_peak_memory(device)
            seconds = time_call(craft_batch, device) / len(images[:batch_size])
        except torch.OutOfMemoryError:
            print(f"{name:24} batch {batch_size:4}: out of memory")
            break
        seconds_per_image[batch_size] = seconds
        print(
            f"{name:24} batch {batch_size:4}: {1000 * seconds:6.2f} ms an image,"
            f" peak {devices.get_peak_memory_mb(device) * 2**20 / 1e9:5.2f} GB,"
            f" first call {cold_seconds:.1f} s"
        )
    batch_size = min(seconds_per_image, key=seconds_per_image.get)
    if remainder := len(images) % batch_size:  # cuDNN plans each new shape on its first use
        attack(images[:remainder], labels[:remainder], batch_size)
    seconds = time_call(partial(attack, images, labels, batch_size), device)
    print(f"{name:24} all images at batch {batch_size}: {seconds:.2f} s")
    return seconds


def create_own_attack(workload, options):
    attack = workload.create_attack(options)

    def craft_images(images, labels, batch_size):
        attack.batch_size = batch_size
        attacked = attack(images, labels)
        if attack.batch_size != batch_size:
            raise torch.OutOfMemoryError(f"batch_size fell to {attack.batch_size}")
        return attacked

    return craft_images


def create_peer_attack(method, use_autocast, workload, options):
    """Return torchattacks over LightEnsemble, as it comes or with autocast and channels-last."""
    import torchattacks
    from torchattacks.wrappers.lgv import LightEnsemble

    device, settings = options.device, workload.resolve_settings(options)
    layout = torch.channels_last if use_autocast else torch.contiguous_format
    # timm returns weights that require gradients; the tuned variant freezes them.
    pool = [
        model.to(device, memory_format=layout).requires_grad_(not use_autocast)
        for model in workload.create_pool(options)
    ]
    ensemble = LightEnsemble(pool, order="shuffle", n_grad=settings.per_step).eval()
    epsilon = settings.epsilon / 255
    attack = getattr(torchattacks, method)(
        ensemble, eps=epsilon, alpha=epsilon / settings.steps, steps=settings.steps, decay=1.0
    )

    def craft_batch(images, labels):
        with torch.autocast(device.type, enabled=use_autocast):
            attacked = attack(images.to(device, memory_format=layout) / 255, labels)
        return (attacked * 255).round().byte().cpu()

    return lambda images, labels, batch_size: torch.cat(
        list(map(craft_batch, images.split(batch_size), labels.split(batch_size)))
    )
