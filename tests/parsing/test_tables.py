"""The shipped progress lines and signatures, and users' own."""

import pytest

from fabricwatch import events as e
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.tables import Tables
from fabricwatch.resources import read_toml
from tests.logs import OOM, ROOT, T, info, only, read, tables

TITAN = "[titan] 2026-03-02 14:07:11,250 - root - INFO - "
DEEPSPEED = "[2026-03-02 14:07:11,250] [INFO] [logging.py:96:log_dist] "
MLLOG = ':::MLLOG {"namespace": "", "time_ms": 1772460431000, "key": '

STEPS = [
    (" [2026-03-02 14:07:11.25] iteration      120/   500 | consumed samples: 6 | elapsed time per iteration (ms): 2500.0 | lm loss: 2.9E+00 |", "megatron", 120, 500, 2.5),
    (" iteration 4/ 500 | elapsed time per iteration (s): 346.5 |", "megatron", 4, 500, 346.5),
    (TITAN + "\x1b[31mstep: 120  \x1b[32mloss:  2.913  memory: 61.20GiB(77.35%)  tps: 6,120  mfu: 35.84%", "torchtitan", 120, None, None),
    (DEEPSPEED + "[Rank 0] step=120, skipped=0, lr=[0.1], mom=[0.9]", "deepspeed", 120, None, None),
    (DEEPSPEED + "epoch=0/micro_step=240/global_step=120, RunningAvgSamplesPerSec=9.1, CurrSamplesPerSec=9", "deepspeed", 120, None, None),
    ("{'loss': '2.913', 'epoch': '0.24'}", "transformers", None, None, None),
    ("  • Total step time: 84.20s", "nemo-rl", None, None, 84.2),
    ("=" * 25 + " Step 12/500 " + "=" * 25, "generic", 12, 500, None),
    (MLLOG + '"tracked_stats", "value": {"train_step_timing": 2.5}}', "mlperf", None, None, 2.5),
    (" 24%|██▍       | 120/500 [04:37<14:37,  2.31s/it]", "tqdm", 120, 500, 2.31),
    ("Epoch 3:  24%|██▍ | 120/500 [04:37<14:37,  4.00it/s, train_step_timing in s=0.25]", "tqdm", 120, 500, 0.25),
    ("Epoch: [3]  [ 120/5005]  eta: 0:20:00  lr: 0.1  loss: 2.9 (3.0)  time: 0.2500  data: 0.01", "generic", 120, None, 0.25),
    ("Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.9", "generic", None, None, None),
    ("iter 120: loss 2.9130, time 250.00ms, mfu 35.84%", "generic", 120, None, 0.25),
    ("Epoch 1 | iter 2 step 2 | loss train: 1.6, val: n/a | iter time: 500 ms", "generic", 2, None, 0.5),
    ("INFO:tensorflow:loss = 0.54, step = 100 (226.3 sec)", "generic", 100, None, None),
    ('{"step": 120, "loss": 2.9}', "generic", 120, None, None),
    ("step 120 | loss 2.9 | val loss 3.0 | data time 0.01s", "generic", 120, None, None),
    ("step:3 - global_seqlen/min:100 - perf/mfu:0.3", "generic", 3, None, None),
    ("2026-03-02 14:07:11,250 INFO step 120 took 1.5s", "generic", 120, None, 1.5),
]  # fmt: skip


@pytest.mark.parametrize(("line", "trainer", "step", "total", "duration"), STEPS)
def test_steps(line, trainer, step, total, duration):
    event = only(line)
    assert (event.trainer, event.step, event.total, event.duration) == (trainer, step, total, duration)


OTHERS = {
    "checkpoint begin": [
        "saving checkpoint at iteration     120 to /ckpt in torch_dist format",
        TITAN + "Saving the checkpoint (or staging if async is enabled).",
        TITAN + "Staging the checkpoint.",
        "Saving checkpoint for step 12...",
        "[NeMo I 2026-03-02 14:07:11 io:1] Checkpoint save for step 120 started at 1772460431.2.",
        "Saving model checkpoint to /runs/no-dropout",
        DEEPSPEED + "[Rank 0] [Torch] Checkpoint global_step1 is about to be saved!",
    ],
    "checkpoint end": [
        "  successfully saved checkpoint from iteration     120 to /ckpt [ t 1/2, p 1/1 ]",
        TITAN + "Finished saving the checkpoint (or staging if async is enabled)in 12.30 seconds.",
        TITAN + "Finished staging the checkpoint in 12.30 seconds.",
        "Global Checkpoint Save : Rank: 0 : Iteration: 120 : Start time: 1.0s : Save duration: 12.300s",
        "Async checkpoint save for step 120 (/ckpt) finalized successfully at 1772460431.2.",
        DEEPSPEED + "[Torch] Checkpoint global_step1 is ready now!",
    ],
    "evaluation begin": [
        TITAN + "validate step: 120  loss:  2.9  tps: 6,120",
        "Evaluating iter 1/75",
        "Validation DataLoader 0:  10%|█ | 1/10 [00:01<00:09,  1.00it/s]",
        "eval step 5 | loss 2.0",
        MLLOG + '"eval_start"}',
    ],
    "evaluation end": [
        " validation loss at iteration 100 | lm loss value: 2.3E+00 |",
        "{'eval_loss': 2.1, 'eval_runtime': 3.0}",
        "val loss 3.0",
        MLLOG + '"eval_stop"}',
    ],
    "job_end completed": [
        "[after training is done] datetime: 2026-03-02 14:07:11",
        TITAN + "Training completed",
        "Training completed. Do not forget to share your model",
        "Finished Training",
        "{'train_runtime': 38093.4, 'train_loss': 1.0}",
        "`Trainer.fit` stopped: `max_steps=10` reached.",
        "[exiting program at iteration 10] datetime: 2026-03-02 14:07:11",
        DEEPSPEED + "Process 73593 exits successfully.",
        MLLOG + '"run_stop", "metadata": {"status": "success"}}',
    ],
    "job_end cancelled": [
        "slurmstepd: error: *** STEP 1.0 ON gpu-a01 CANCELLED AT 2026-03-02T14:07:11 DUE TO TIME LIMIT ***",
        "W0302 14:07:11.250000 1 api.py:1] Received 15 death signal, shutting down workers",
        "KeyboardInterrupt",
    ],
    "job_end failed": [
        "E0302 14:07:11.250000 1 api.py:1] failed (exitcode: -6) local_rank: 0 (pid: 4120) of binary: python",
        "srun: error: gpu-a01: tasks 1-7: Exited with exit code 134",
        "mpirun detected that one or more processes exited with non-zero status, thus causing",
    ],
}


@pytest.mark.parametrize(("meaning", "line"), [(key, line) for key in OTHERS for line in OTHERS[key]])
def test_pauses_and_ends(meaning, line):
    event = only(line)
    assert f"{event.__struct_config__.tag} {getattr(event, 'state', None) or event.outcome}" == meaning


@pytest.mark.parametrize(
    ("line", "cumulative"),
    [
        ("|       CUDA OOMs: 0            |        cudaMalloc retries: 4         |", True),
        (TITAN + "4 CUDA memory allocation retries.", False),
        (DEEPSPEED + "4 pytorch allocator cache flushes since last step.", False),
    ],
)
def test_allocator_retries(line, cumulative):
    event = only(line)
    assert (event.count, event.cumulative) == (4, cumulative)


LOOK_ALIKES = [
    "Namespace(batch=32, step=10, loss=1.0)",
    "  train_iters ..................................... 500",
    "  exit_message .................................... training finished",
    "+ python train.py step=10 loss=1",
    "python train.py --step 10 --loss 1",
    "  step: 100",
    "iteration=0,",
    "'lr_warmup_steps': -1, 'loss': 1,",
    "step 0.5 loss 1",
    "Training starts at step 1",
    "Loading checkpoint shards:  50%|█████ | 1/2 [00:02<00:02,  2.00s/it]",
    "Map:  50%|█████ | 500/1000 [00:02<00:02, 250.00 examples/s]",
    "Generating train split:  50%|█████ | 1/2 [00:02<00:02,  2.00s/it]",
    "Train dataset:  50%|█████ | 1/2 [00:02<00:02,  2.00s/it]",
    "100%|██████████| 3/3 [00:00<00:00, 822.36it/s]",
    "  0%|          | 0/500 [00:00<?, ?it/s]",
    "CUDA graph capture for training complete",
    "Tokenizer training finished.",
    "Epoch 3: training complete.",
    "Finished training epoch 3",
    '    print("Training complete.")',
    '    logger.info("Saving checkpoint")',
    "Defaulting to a single file if checkpoint is saved in HF format",
    "The checkpoint will be saved to /ckpt",
    "Not saving checkpoint at step 5",
    "Saving checkpoints every 500 steps",
    "Loading the last saved checkpoint",
    "Running validation every 100 steps",
    "    validation: 146534400",
    DEEPSPEED + "[Torch] Saved /ckpt/layer_00-model_states.pt.",
    MLLOG + '"opt_steps", "value": 5, "metadata": {"step": 5, "loss": 1}}',
]
HARMLESS = [
    "[Rem Allocator] Allocation failed (segment 0, fd 55)",
    "Could not find any local path from gpu 0 to net.",
    "Call to ibv_modify_qp failed with 110 Connection timed out, retrying 1/34 after 100 msec sleep",
    "socketPollConnect: connect to 10.0.0.2<1> returned Connection refused, retrying (1/34) after sleep",
    "[Service thread] Connection closed by localRank 3",
    "socketFinalizeAccept: wrong magic 1 != 2",
    "NET/IB : mlx5_3:1 Got async error event: port active",
    "NET/IB : mlx5_3:1 Got non-fatal async event: client reregistration(17)",
    "NET/IB : No device found.",
    "frame #0: c10::Error::Error(c10::SourceLocation) + 0x57",
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
    "Async NCCL error handling is on",
    "output message truncated to 80 characters",
    "GPU 0: 0 uncorrectable ECC errors",
    "    except torch.OutOfMemoryError:",
    '    raise ValueError("bad")',
    "NVRM: Xid (PCI:0000:5d:00): 63, pid=1, Row Remapper: New row marked",
]


@pytest.mark.parametrize("line", LOOK_ALIKES + HARMLESS)
def test_look_alikes_and_harmless_lines_mean_nothing(line):
    assert read(line, info(line)) == []


SIGNATURES = {
    "memlock_limit": "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
    "gpu_memory_registration": "Call to ibv_reg_mr failed with error Bad address",
    "shared_memory_full": "Error: failed to extend /dev/shm/nccl-a to 9637892 bytes",
    "shared_memory_removed": "unlink shared memory /dev/shm/nccl-a failed, error: No such file or directory",
    "queue_pair_setup": "Call to ibv_modify_qp failed with 101 Network is unreachable, on dev mlx5_0:1",
    "pcie_protection": "NET/IB: Got completion from peer a<1> with status=IBV_WC_LOC_PROT_ERR(4) opcode=X(0) vendor_err=81 hca m",
    "version_mismatch": "Mismatched NCCL version detected : rank 0 version 22707 rank 8 version 22605",
    "duplicate_gpu": "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 5d000",
    "no_network": "Bootstrap : no socket interface found",
    "driver_too_old": "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
    "nvls_failure": "Cuda failure 802 'system not yet initialized'",
    "device_unopened": "NET/IB : Unable to open device mlx5_0",
    "port_error": "NET/IB : mlx5_3:1 Got async error event: port error",
    "kernel_link_down": "mlx5_core 0000:5e:00.0 eth2: Link down",
    "kernel_nic_failure": "mlx5_core 0000:5e:00.0: Port module event: module 0, Cable unplugged",
    "retry_exceeded": "NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129",
    "completion_flushed": "NET/IB : Got completion with error 5, opcode 0, len 0, vendor err 249",
    "completion_error": "NET/IB: Got completion from peer 10.0.0.2<1> with status=10 opcode=0 len=0 vendor err 136",
    "libfabric_error": "NET/OFI Request 0x7f completed with error. RC: 5. Error: Unresponsive receiver",
    "connect_failed": "socketStartConnect: Connect to 172.17.0.1<4000> failed : No route to host",
    "fingerprint_mismatch": "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: A, but Rank 3 is running collective: B",
    "size_mismatch": "Message truncated : received 8 bytes instead of 4",
    "clients_missing": "DistStoreError: Timed out after 901 seconds waiting for clients. 1/4 clients joined.",
    "barrier_timeout": "RuntimeError: Timed out initializing process group in store based barrier on rank: 0",
    "desync_report": "\t[1, 2] finished collective #5, but didn't join collective #6",
    "watchdog_stuck": "[PG 0 Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress",
    "wait_timeout": "RuntimeError: Timed out waiting 6000ms for recv operation to complete",
    "gpu_xid": "NVRM: Xid (PCI:0000:5d:00): 79, pid=1, GPU has fallen off the bus.",
    "gpu_lost": "NVRM: GPU 0000:5d:00.0: GPU has fallen off the bus.",
    "gpu_program_xid": "NVRM: Xid (PCI:0000:5d:00): 31, pid=1, MMU Fault",
    "gpu_out_of_memory": OOM,
    "gpu_out_of_memory_logged": "INFO - CUDA out of memory. Tried to allocate 2.00 GiB.",
    "gpu_hardware_error": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    "cuda_error": "RuntimeError: CUDA error: an illegal memory access was encountered",
    "nccl_cuda_failure": "Cuda failure 2 'out of memory'",
    "killed": "mpirun noticed that process rank 3 with PID 4120 on node gpu-a01 exited on signal 9 (Killed).",
    "segmentation_fault": "Fatal Python error: Segmentation fault",
    "remote_error": "NCCL error: remote process exited or there was a network error, NCCL version 2.21.5",
    "peer_closed": "socketProgress: Connection closed by remote peer gpu-a02<4000>",
    "nccl_error": "RuntimeError: NCCL communicator was aborted on rank 3.",
    "hip_ipc_failure": "hipIpcGetMemHandle failed : invalid argument",
    "model_mismatch": "RuntimeError: params[3] in this process with sizes [8] appears not to match sizes of the same param in process 0.",
    "unique_id_missing": "RuntimeError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout",
    "amd_memory_fault": "Memory access fault by GPU node-4 (Agent handle: 0x55) on address 0x7f00. Reason: Unknown.",
    "node_failure": "srun: error: Node failure on gpu-a02",
    "ray_worker_died": "A worker died or was killed while executing a task. Worker IP address: 10.0.0.2 Worker port: 1 Worker PID: 103",
    "first_exit": "-- Process 2 terminated with the following error:",
    "actor_died": "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.",
    "gave_up": "RuntimeError: Socket Timeout",
    "exception": "json.decoder.JSONDecodeError: Expecting value",
}


@pytest.mark.parametrize(("name", "line"), SIGNATURES.items())
def test_signatures(name, line):
    assert [event.name for event in read(line) if isinstance(event, e.Fault)] == [name]


def test_every_signature_has_an_example():
    assert {row.name for row in tables().signatures.rows if row.role != "harmless"} <= SIGNATURES.keys()


@pytest.mark.parametrize(("section", "table"), [("signature", "signatures"), ("progress", "progress")])
def test_the_shipped_files_are_tried_in_the_order_of_their_numbers(section, table):
    files = sorted((ROOT / "parsers" / table).iterdir(), key=lambda path: int(path.name[:2]))
    assert len({path.name[:2] for path in files}) == len(files)
    written = [row["contains"] for path in files for row in read_toml(path)[section]]
    assert [row.contains for row in getattr(tables(), table).rows] == written


def test_a_launchers_report_is_about_the_process_it_names():
    fault = read("[rank0]: failed (exitcode: -9) local_rank: 3 (pid: 4123) of binary: python")[0]
    assert (fault.name, fault.pid, fault.rank) == ("killed", 4123, None)


def test_the_kernel_names_its_host():
    fault = only(f"2026-03-02T14:07:11Z gpu-a01.example.org kernel: {SIGNATURES['gpu_xid']}")
    assert (fault.host, fault.time, fault.details) == ("gpu-a01", T, {"pci": "0000:5d:00", "xid": "79"})


def test_a_users_rows_come_first(tmp_path):
    (tmp_path / "site.toml").write_text(
        "version = 1\n[[progress]]\ntrainer = 'ours'\nkind = 'step'\ncontains = ['tick']\n"
        "pattern = 'tick (?P<step>\\S+) in (?P<ms>\\S+)'\n"
        "[[signature]]\nname = 'expected'\nrole = 'harmless'\ncontains = ['ValueError: retry']\n"
    )
    events = read("tick 1,200 in 250", "tick x in nan", "ValueError: retry", known=Tables([tmp_path]))
    assert [(event.step, event.duration) for event in events] == [(1200, 0.25), (None, None)]


def test_a_wrong_pattern_is_named(tmp_path):
    (tmp_path / "site.toml").write_text(
        "version = 1\n[[signature]]\nname = 'a'\nrole = 'hint'\ncontains = ['ab']\npattern = '(x'"
    )
    with pytest.raises(FabricwatchError, match=r"'\(x'"):
        Tables([tmp_path])
