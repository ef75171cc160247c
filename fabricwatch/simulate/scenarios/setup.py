"""Set-up faults. Two only slow the job down; the rest end it before its first step."""

from collections.abc import Callable

from fabricwatch.simulate.cluster import Host, Rank
from fabricwatch.simulate.job import SlowLinks
from fabricwatch.simulate.nccl import BRIDGE, BRIDGE_ADDRESS, LOCAL_PROTECTION, SETUP_SECONDS
from fabricwatch.simulate.options import VERSIONS, release
from fabricwatch.simulate.scene import ANY_SIZE, TWO_HOSTS, Scenario, Scene, Size, Truth


def _truth(scene: Scene, why: str, *hosts: Host) -> Truth:
    return Truth("misconfiguration", why, scene.start, hosts=hosts)


def _run_slowly(scene: Scene, ranks: list[Rank], factor: float) -> None:
    slowed = frozenset(rank.index for rank in ranks)
    scene.plan.slow_links.append(SlowLinks(range(1, scene.steps + 1), slowed, factor))
    scene.run()
    scene.record()


def _set_up(scene: Scene, *, groups: bool = True, channels: bool = False) -> None:
    for rank in scene.cluster.ranks:
        scene.nccl.start(rank, scene.start)
        if groups:
            scene.nccl.form_groups(rank, scene.start)
        if channels:
            scene.nccl.connect(rank, scene.start)


def _fail(scene: Scene, rank: Rank, place: str, message: str, result: int = 2) -> None:
    at = scene.start + SETUP_SECONDS + scene.rng.uniform(0, 0.2)
    scene.nccl.warn(rank, at, place, message, result)
    scene.console.nccl_error(rank, at + 0.1, scene.nccl.version(rank), result, message)


def _socket_fallback(scene: Scene, host: Host) -> Truth:
    scene.nccl.without_rdma.add(host)
    _run_slowly(scene, scene.cluster.on(host), 5)
    return _truth(scene, "One host finds no RDMA device and uses sockets, while its peers use IB.", host)


def _gpudirect_off(scene: Scene, _: Host) -> Truth:
    scene.nccl.gpudirect = False
    _run_slowly(scene, scene.cluster.ranks, 1.8)
    return _truth(scene, "No channel between hosts uses GPUDirect RDMA.", *scene.cluster.hosts)


def _mixed_versions(scene: Scene, host: Host) -> Truth:
    nccl, odd = scene.nccl, scene.cluster.on(host)
    nccl.versions[host] = VERSIONS[abs(VERSIONS.index(scene.options.nccl) - 1)]
    _set_up(scene, groups=False)
    usual = next(rank for rank in scene.cluster.ranks if rank not in odd)

    def described(rank: Rank) -> str:
        major, minor, patch = nccl.release(rank)
        return f"rank {rank.index} version {major * 10_000 + minor * 100 + patch}"

    if min(release(nccl.versions[host]), scene.options.release) >= (2, 23):
        for rank in scene.cluster.ranks:
            other = usual if rank in odd else odd[0]
            message = f"Mismatched NCCL version detected : {described(other)} {described(rank)}"
            _fail(scene, rank, "init.cc:742 initTransportsRank", message, 5)
    else:
        message = "Message truncated : received 176 bytes instead of 64"
        _fail(scene, usual, "bootstrap.cc:77 bootstrapNetRecv", message, 3)
    truth = _truth(scene, "One host runs another NCCL version than the rest.", host)
    truth.ranks = odd
    return truth


def _memlock(scene: Scene, host: Host) -> Truth:
    _set_up(scene)
    for rank in scene.cluster.on(host):
        message = "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
        _fail(scene, rank, "misc/ibvwrap.cc:167 wrap_ibv_reg_mr_iova2", message)
    return _truth(scene, "One host cannot pin memory for RDMA.", host)


def _shm(scene: Scene, host: Host) -> Truth:
    _set_up(scene)
    rank = scene.rng.choice(scene.cluster.on(host))
    segment = f"/dev/shm/nccl-{scene.rng.getrandbits(24):06x}"
    message = f"Error: failed to extend {segment} to 5767172 bytes"
    scene.nccl.warn(rank, scene.start + SETUP_SECONDS, "misc/shmutils.cc:72 ncclShmOpen", message)
    message = f"Error while creating shared memory segment {segment} (size 5767168)"
    _fail(scene, rank, "misc/shmutils.cc:113 ncclShmOpen", message)
    return _truth(scene, "One host's /dev/shm is too small.", host)


def _interface(scene: Scene, _: Host) -> Truth:
    root = scene.cluster.hosts[0]
    scene.nccl.on_bridge.add(root)
    _set_up(scene, groups=False)
    address = f"{BRIDGE_ADDRESS}<{scene.rng.randint(32768, 60999)}>"
    if scene.options.release < (2, 24):
        message = f"socketStartConnect: Connect to {address} failed : No route to host"
    else:
        message = (
            f"socketPollConnect: connect to {address} returned No route to host, "
            "exceeded error retry count after 35 attempts"
        )
    for rank in scene.cluster.ranks[scene.options.gpus :]:
        _fail(scene, rank, "misc/socket.cc:589 socketConnectCheck", message)
    truth = _truth(scene, "The first host announces a bridge's address, which the others cannot reach.", root)
    truth.devices = [BRIDGE]
    return truth


def _gid(scene: Scene, host: Host) -> Truth:
    _set_up(scene)
    for rank in scene.cluster.on(host):
        scene.nccl.info(rank, scene.start + 0.9, "NCCL_IB_GID_INDEX set by environment to 0.")
        message = "Call to ibv_modify_qp failed with error Network is unreachable"
        if scene.options.release >= (2, 24):
            message = (
                f"Call to ibv_modify_qp failed with 101 Network is unreachable, on dev {rank.device}:1, "
                "curr state INIT, next state RTR, local GID index 0, "
                f"local GID fe80::ba3f:d2ff:fe00:{rank.index + 1:x}, "
                f"remote GID {scene.cluster.neighbours(rank)[1].gid}"
            )
        _fail(scene, rank, "misc/ibvwrap.cc:302 wrap_ibv_modify_qp", message)
    return _truth(scene, "One host is forced onto a link-local GID, so its queue pairs cannot connect.", host)


def _acs(scene: Scene, host: Host) -> Truth:
    _set_up(scene, channels=True)
    for rank in scene.cluster.on(host):
        at = scene.start + SETUP_SECONDS + scene.rng.uniform(0, 0.2)
        message = scene.nccl.completion_error(rank, scene.cluster.neighbours(rank)[1], at, LOCAL_PROTECTION)
        scene.console.nccl_error(rank, at + 0.1, scene.options.nccl, 6, message)
    return _truth(scene, "One host's first GPUDirect sends fail with a local protection error.", host)


_VARIANTS: dict[str, tuple[Callable[[Scene, Host], Truth], Size]] = {
    "socket_fallback": (_socket_fallback, TWO_HOSTS),
    "gpudirect_off": (_gpudirect_off, TWO_HOSTS),
    "mixed_versions": (_mixed_versions, Size("at least 3 hosts", lambda options: options.hosts >= 3)),
    "memlock": (_memlock, TWO_HOSTS),
    "shm": (_shm, ANY_SIZE),
    "interface": (_interface, TWO_HOSTS),
    "gid": (_gid, TWO_HOSTS),
    "acs": (_acs, TWO_HOSTS),
}

SCENARIOS = {
    "misconfiguration": Scenario(
        "A set-up fault that slows the job or stops it from starting",
        lambda scene: _VARIANTS[str(scene.variant)][0](scene, scene.any_rank().host),
        steps=14,
        variants={name: size for name, (_, size) in _VARIANTS.items()},
    )
}
