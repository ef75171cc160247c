"""Every shipped progress row, on lines that it must read and on look-alikes."""

import re

import pytest

from fabricwatch.events import JobEnd
from fabricwatch.parsing.parser import Tally
from support.logs import info, only, read, tables

TITAN = "[titan] 2026-03-02 14:07:11,250 - root - INFO - "
DEEPSPEED = "[2026-03-02 14:07:11,250] [INFO] [logging.py:96:log_dist] "
MLLOG = ':::MLLOG {"namespace": "", "time_ms": 1772460431000, "key": '

STEPS = [
    (" [2026-03-02 14:07:11.25] iteration      120/   500 | consumed samples: 6 | elapsed time per iteration (ms): 2500.0 | lm loss: 2.9E+00 |", "megatron", 120, 500, 2.5),
    (" iteration 4/ 500 | elapsed time per iteration (s): 346.5 |", "megatron", 4, 500, 346.5),
    (TITAN + "\x1b[31mstep: 120  \x1b[32mloss:  2.913  memory: 61.20GiB(77.35%)  tps: 6,120  mfu: 35.84%", "torchtitan", 120, None, None),
    (DEEPSPEED + "[Rank 0] step=120, skipped=0, lr=[0.1], mom=[0.9]", "deepspeed", 120, None, None),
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
    ("Training epoch 0, iteration 17/99 | lr: 2.6e-06 | global_step: 17 | reduced_train_loss: 11.03 | train_step_timing in s: 12.64", "nemo", 17, None, 12.64),
    ("completed step: 12, seconds: 1.250, TFLOP/s/device: 180.1, loss: 9.1", "maxtext", 12, None, 1.25),
    ("2026-03-02 14:07:11 | INFO | train_inner | epoch 001:    100 / 500 loss=9.1, ups=2, num_updates=600, lr=0.1", "fairseq", 600, None, None),
    ("120/500 [======>.......................] - ETA: 1:20 - loss: 0.5", "keras", 120, None, None),
    ("critic:  24%|██▍ | 120/500 [04:37<14:37,  2.31s/it, loss=0.25]", "tqdm", 120, 500, 2.31),
    ("Epoch: [3][ 120/5005]\tTime  0.250 ( 0.260)\tLoss 2.9130e+00 (3.0e+00)", "generic", 120, None, None),
    ("2026-03-02 14:07:11,250   INFO  Train:   11/20 ( 55%) [ 399/1935 ( 21%)]  Loss: 1.589 (1.32)", "generic", 399, None, None),
    ("03/02 14:07:11 - mmengine - INFO - Epoch(train)  [1][  50/7330]  lr: 1.9e-03  time: 0.25  loss: 2.9", "generic", 50, None, None),
    ("2026-03-02 14:07:11,250 - root - INFO - Current iteration: 400/500000 (0.1%)", "generic", 400, 500000, None),
    ("[batch=10/1000]:", "generic", 10, 1000, None),
    ("step 120 | loss 2.9 | total time: 3100s", "generic", 120, None, None),
    ("step 120 | loss 2.9 | elapsed time 3100s | batch time: 0.5s", "generic", 120, None, 0.5),
    ("step 120 | remaining time: 3100s", "generic", 120, None, None),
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
        "Test:  [ 10/196]  eta: 0:00:20  loss: 1.0",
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
        "Training is done!",
        "Training time 1:23:45",
        "2026-03-02 14:07:11,250   INFO  **********************End training models/a(default)**********************",
        "[default] worker group successfully finished. Waiting 300 seconds for other agents to finish.",
        "Job 'raysubmit_a1' succeeded",
        "Successfully completed.",
        "INFO:     Application shutdown complete.",
    ],
}


@pytest.mark.parametrize(("meaning", "line"), [(key, line) for key in OTHERS for line in OTHERS[key]])
def test_pauses_and_ends(meaning, line):
    event = only(line)
    assert f"{event.__struct_config__.tag} {getattr(event, 'state', None) or event.outcome}" == meaning


SLURM = "slurmstepd: error: *** STEP 4711.0 ON gpu-a01 "
CANCELLED = SLURM + "CANCELLED AT 2026-03-02T14:07:11 "
ENDS = [
    (CANCELLED + "DUE TO TIME LIMIT ***", "cancelled", "Slurm's time limit"),
    ("salloc: Job 4711 has exceeded its time limit and its allocation has been revoked.", "cancelled", "Slurm's time limit"),
    (CANCELLED + "DUE TO PREEMPTION ***", "cancelled", "preemption by Slurm"),
    (CANCELLED + "DUE TO JOB REQUEUE ***", "cancelled", "a requeue by Slurm"),
    (CANCELLED + "DUE to SIGNAL Terminated ***", "cancelled", "a cancellation through Slurm"),
    (CANCELLED + "DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***", "failed", "the failure of a node"),
    (CANCELLED + "DUE TO TASK FAILURE ***", "failed", "the failure of a task"),
    (SLURM + "FAILED (non-zero exit code or other failure mode) ***", "failed", "the failure of a task"),
    ("srun: error: gpu-a01: tasks 2-3: Out Of Memory", "failed", "Slurm's memory limit"),
    ("srun: error: gpu-a01: tasks 1-7: Exited with exit code 134", "failed", "SIGABRT"),
    ("srun: error: gpu-a01: task 1: Exited with exit code 13", "failed", "exit code 13"),
    ("srun: error: gpu-a01: task 1: Killed", "failed", "SIGKILL"),
    ("srun: error: gpu-a01: task 1: Bus error (core dumped)", "failed", "SIGBUS"),
    ("=>> PBS: job killed: walltime 3625 exceeded limit 3600", "cancelled", "PBS's time limit"),
    ("=>> PBS: job killed: ncpus 33.20 exceeded limit 16 (sum)", "failed", "PBS's limit on ncpus"),
    ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.", "cancelled", "LSF's time limit"),
    ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", "failed", "LSF's memory limit"),
    ("TERM_PREEMPT: job killed after preemption", "cancelled", "preemption by LSF"),
    ("TERM_OWNER: job killed by owner.", "cancelled", "a cancellation through LSF"),
    ("Exited with exit code 1.", "failed", "exit code 1"),
    ("Warning  DeadlineExceeded  5s  job-controller  Job was active longer than specified deadline", "cancelled", "Kubernetes' deadline"),
    ("      Reason:       OOMKilled", "failed", "the container's memory limit"),
    ("Message:  The node was low on resource: memory.", "failed", "an eviction from a node that was low on memory"),
    ("Message:  Pod was terminated in response to imminent node shutdown.", "cancelled", "the shutdown of its node"),
    ("Normal  Preempted  9s  default-scheduler  Preempted by default/other on node gpu-a01", "cancelled", "preemption by Kubernetes"),
    ("Warning  BackoffLimitExceeded  5s  job-controller  Job has reached the specified backoff limit", "failed", "Kubernetes' limit on restarts"),
    ("command terminated with exit code 137", "failed", "SIGKILL"),
    ("W0302 14:07:11.250000 1 api.py:1] Received 15 death signal, shutting down workers", "cancelled", "SIGTERM"),
    ("KeyboardInterrupt", "cancelled", "SIGINT (Ctrl-C)"),
    ("E0302 14:07:11.250000 1 api.py:1] failed (exitcode: -6) local_rank: 0 (pid: 4120) of binary: python", "failed", "SIGABRT"),
    ("E0302 14:07:11.250000 1 api.py:1] failed (exitcode: 1) local_rank: 0 (pid: 4120) of binary: python", "failed", "exit code 1"),
    (DEEPSPEED + "['python', 'train.py'] exits with return code = -15", "failed", "SIGTERM"),
    ("[rank: 1] Child process with PID 4121 terminated with code 1. Forcefully terminating all other processes", "failed", "exit code 1"),
    ("mpirun noticed that process rank 3 with PID 4120 on node gpu-a01 exited on signal 11 (Segmentation fault).", "failed", "SIGSEGV"),
    ("mpirun detected that one or more processes exited with non-zero status, thus causing", "failed", None),
    ("=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES", "failed", None),
    ("torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGSEGV", "failed", "SIGSEGV"),
    ("torch.multiprocessing.spawn.ProcessRaisedException:", "failed", None),
    ("subprocess.CalledProcessError: Command '['/usr/bin/python3', 'train.py']' returned non-zero exit status 1.", "failed", "exit code 1"),
    ("run.sh: line 12:  4120 Segmentation fault      (core dumped) python train.py", "failed", "SIGSEGV"),
    ("run.sh: line 12:  4120 Aborted                 (core dumped) python train.py", "failed", "SIGABRT"),
    ("Job 'raysubmit_a1' failed", "failed", None),
    ("Job 'raysubmit_a1' was stopped", "cancelled", "a cancellation through Ray"),
    ("INFO 03-02 14:07:11 [core.py:1332] [shutdown] EngineCore: trigger received signal=SIGTERM", "cancelled", "SIGTERM"),
    ("[2026-03-02 14:07:11] SIGTERM received. Draining requests and shutting down...", "cancelled", "SIGTERM"),
]  # fmt: skip


@pytest.mark.parametrize(("line", "outcome", "reason"), ENDS)
def test_an_end_says_why(line, outcome, reason):
    (end,) = [event for event in read(line) if isinstance(event, JobEnd)]
    assert (end.outcome, end.reason) == (outcome, reason)
    assert end.time_limit == (reason or "").endswith(("time limit", "deadline"))
    assert end.workload == ("slurm-4711" if "4711" in line else None)


RETRIES = [
    ("|       CUDA OOMs: 0            |        cudaMalloc retries: 4         |", True),
    (TITAN + "4 CUDA memory allocation retries.", False),
    (DEEPSPEED + "4 pytorch allocator cache flushes since last step.", False),
]


@pytest.mark.parametrize(("line", "cumulative"), RETRIES)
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
    "Epoch 3:   0%|          | 0/500 [00:00<?, ?it/s]",
    "Waiting for rank 0: 12it [00:12,  1.00it/s]",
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
    "saved /ckpt/model-00001-of-00004.safetensors",
    "run.sh: line 30: 41201 Killed                  nvidia-smi dmon -s u > gpu.log",
    "Step 2: Download the data",
    "Step 1/3: installing packages",
    "Epoch(val) [1][ 50/625]  loss: 1.0",
    "Training time: 25.1s",
    "When training is done, the model is saved",
    "Successfully completed 3 downloads.",
    "subprocess.CalledProcessError: Command '['git', 'rev-parse', 'HEAD']' returned non-zero exit status 128.",
]


@pytest.mark.parametrize("line", LOOK_ALIKES)
def test_look_alikes_mean_nothing(line):
    assert read(line, info(line)) == []


BARS = [
    ("Loading checkpoint shards:  50%|█████ | 1/2 [00:02<00:02,  2.00s/it]", "Loading checkpoint shards", "1/2"),
    ("Map:  50%|█████ | 500/1000 [00:02<00:02, 250.00 examples/s]", "Map", "500/1000"),
    ("Generating train split:  50%|█████ | 1/2 [00:02<00:02,  2.00s/it]", "Generating train split", "1/2"),
    ("Train dataset:  50%|█████ | 1/2 [00:02<00:02,  2.00s/it]", "Train dataset", "1/2"),
    ("100%|██████████| 3/3 [00:00<00:00, 822.36it/s]", "", "3/3"),
    ("Validating:  24%|██▍ | 120/500 [04:37<14:37,  2.31s/it, loss=0.25]", "Validating", "120/500"),
    ("Processed prompts:   0%|     | 0/256 [00:00<?, ?it/s, est. speed input: 0.00 toks/s]", "Processed prompts", "0/256"),
    ("model.bin:  31%|███  | 1.55G/4.98G [00:12<00:27, 125MB/s]", "model.bin", "1.55G/4.98G"),
    ("Rollout: 17it [00:34,  2.01s/it]", "Rollout", "17"),
]  # fmt: skip


@pytest.mark.parametrize(("line", "title", "position"), BARS)
def test_any_other_bar_is_work_and_no_step(line, title, position):
    assert [(event.title, event.position) for event in read(line)] == [(title, position)]


VLLM = "INFO 03-02 14:07:11 [loggers.py:310] {}Avg prompt throughput: 2.0 tokens/s, Avg generation throughput: 5.5 tokens/s, {}"
SERVING = [
    (VLLM.format("Engine 001: ", "Running: 3 reqs, Waiting: 1 reqs"), ("vllm", "001", 4, 7.5)),
    (VLLM.format("", "Running: 0 reqs, Swapped: 0 reqs, Pending: 0 reqs"), ("vllm", "", 0, 7.5)),
    ("INFO 03-02 14:07:11 Starting vLLM API server 0 on http://0.0.0.0:8000", ("vllm", "", None, None)),
    ("[2026-03-02 14:07:11 TP0] Decode batch, #running-req: 18, gen throughput (token/s): 900.1", ("sglang", "", None, 900.1)),
    ("INFO:     Application startup complete.", ("uvicorn", "", None, None)),
]  # fmt: skip


@pytest.mark.parametrize(("line", "status"), SERVING)
def test_a_server_says_whether_it_has_work(line, status):
    event = only(line)
    assert (event.server, event.engine, event.requests, event.tokens_per_second) == status


SERVERS = ["INFO 03-02 14:07:11 vLLM API server version 0.10.0", "[TensorRT-LLM][INFO] Rank 0 is using GPU 0"]


@pytest.mark.parametrize("line", SERVERS)
def test_a_servers_other_lines_are_recognised_and_are_no_step(line):
    tally = Tally()
    assert read(line, tally=tally) == []
    assert tally.recognised == 1


def timer(step):
    return (
        f"epoch=0/micro_step={2 * step}/global_step={step}, RunningAvgSamplesPerSec=9.1, CurrSamplesPerSec=9"
    )


def test_a_resumed_deepspeed_job_has_one_count_of_steps():
    lines = [text for n in (1, 2, 3) for text in (f"[Rank 0] step={8000 + n}, skipped=0, lr=[0.1]", timer(n))]
    assert [event.step for event in read(*(DEEPSPEED + line for line in lines))] == [8001, 8002, 8003]


CALL = (
    DEEPSPEED
    + "[Rank 3] comm op: reduce_scatter_tensor | time (ms): 1.25 | msg size: 1.5 KB | algbw (Gbps): 9"
)


def test_deepspeeds_comms_logger_gives_a_call_with_its_time_and_size():
    call = only(CALL)
    assert (call.op, call.duration, call.bytes, call.rank) == ("ReduceScatter", 0.00125, 1536, 3)


def test_every_row_is_the_first_to_match_some_line():
    lines = (
        [case[0] for case in STEPS + ENDS + RETRIES + BARS + SERVING]
        + LOOK_ALIKES
        + SERVERS
        + [timer(1), CALL]
    )
    lines += [line for group in OTHERS.values() for line in group]
    plain = [re.sub(r"\x1b\[\d+m", "", line).strip() for line in lines]
    matched = [found[0] for line in plain if (found := tables().progress.match(line))]
    assert [row for row in tables().progress.rows if row not in matched] == []
