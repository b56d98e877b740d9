"""The forms in which trainers print. Each line is written for this test, in a form that some trainer has."""

import math

import pytest

from support.metrics import metrics_of

# In each, STEP is the counter, LOSS the loss and RATE the learning rate.
FORMS = [
    "{'step': STEP, 'loss': LOSS, 'learning_rate': RATE}",
    "{'loss': 'LOSS', 'learning_rate': 'RATE', 'global_step/max_steps': 'STEP/900', 'remaining_time': '1h 2m 3s'}",
    "{'step': STEP, 'loss': tensor(LOSS, device='cuda:0', grad_fn=<NllLossBackward0>), 'lr': [RATE]}",
    "{'iter': STEP, 'train/loss': np.float32(LOSS), 'optim/lr': np.float64(RATE)}",
    "step=STEP loss=Array(LOSS, dtype=float32) lr=RATE",
    '{"time": "2025-03-04T05:06:07Z", "level": "info", "step": STEP, "loss": LOSS, "lr": RATE}',
    'train_inner | {"epoch": 1, "update": 0.25, "loss": "LOSS", "wps": "81234.5", "num_updates": "STEP", "lr": "RATE"}',
    "2025-03-04 05:06:07 | INFO | train_inner | epoch 001:   STEP / 900 loss=LOSS, ppl=9.1, num_updates=STEP, lr=RATE",
    " [2025-03-04 05:06:07] iteration   STEP/   900 | elapsed time per iteration (ms): 41.5 | learning rate: RATE "
    "| lm loss: LOSS | loss scale: 1.0 | number of nan iterations:   0 |",
    "[titan] 2025-03-04 05:06:07,123 - root - INFO - \x1b[31mstep: STEP  \x1b[32mloss:  LOSS  "
    "\x1b[33mmemory: 9.46GiB(64.99%)  tps: 7,282  lr: RATE\x1b[39m",
    "03/04/2025 05:06:07 [INFO|DP=0|PP=1|TP=0]: iteration: STEP / 900 | tokens: 8.5G | lm_loss: LOSS | lr: RATE",
    "Training epoch 0, iteration STEP/899 | lr: RATE | global_step: STEP | reduced_train_loss: LOSS",
    "iter STEP: loss LOSS, time 35.21ms, mfu 12.40%, lr RATE",
    "step   STEP/900 | train loss LOSS | norm 0.31 | lr RATE | (212.4 ms | 241120 tok/s)",
    "STEP | loss LOSS | lr RATE | 310.5ms",
    "Step STEP | loss:LOSS lr:RATE tokens_per_second_per_gpu:1520.2",
    "step:STEP - actor/entropy:0.41 - actor/loss:LOSS - actor/lr:RATE",
    "I0304 05:06:07.123456 1402 train.py:88] [STEP] loss=LOSS, learning_rate=RATE",
    "[03/04 05:06:07 d2.utils.events]:  eta: 1 day, 2:03:04  iter: STEP  loss_cls: 0.7  total_loss: LOSS  lr: RATE",
    "03/04 05:06:07 - mmengine - INFO - Epoch(train)  [1][STEP/900]  lr: RATE  eta: 2:03:04  loss: LOSS",
    "Epoch: [0][STEP/900]\tTime 0.312 (0.350)\tLoss LOSS (7.1234)\tAcc@1 12.500 (10.250)\tLR RATE",
    "Epoch: [0]  [STEP/900]  eta: 0:12:01  lr: RATE  loss: LOSS (7.1234)  time: 0.51  max mem: 9120",
    "Train: 0 [ STEP/900 ( 4%)]  Loss: LOSS (6.91)  Time: 0.412s,  621.30/s  (0.5s,  512.00/s)  LR: RATE",
    "Epoch [1/5], Step [STEP/900], Loss: LOSS, LR: RATE",
    "| epoch   1 |   STEP/  900 batches | lr RATE | ms/batch 12.50 | loss  LOSS | ppl   310.22",
    "[1/5][STEP/900] Loss_D: LOSS Loss_G: 4.1 lr: RATE",
    "STEP: loss=LOSS lr=RATE",
    " STEP: 9.1, LOSS avg loss, RATE lr, 2.05 seconds, 128 images",
    "epoch0: batchSTEP: loss: LOSS; lr: RATE",
    "[2025-03-04 05:06:07] Ep. 1 : Up. STEP : Cost LOSS : Time 6.91s : 135.7 words/s : L.r. RATE",
    "The training loss at step STEP is LOSS, lr RATE",
    "WARNING:root:step STEP loss LOSS lr RATE",
    "Learning iteration STEP/900\n  Surrogate loss: LOSS\n  Learning rate: RATE\n  Total timesteps: 98304",
    "Iteration STEP, loss = LOSS, lr = RATE",
    "At step STEP the loss is LOSS. Current learning rate is RATE.",
    "(Trainer pid=4242) step STEP loss LOSS lr RATE",
    "\rEpoch 0:   4%|▍         | STEP/900 [00:03<01:10, 11.52it/s, v_num=3, train_loss=LOSS, lr=RATE]",
    "\r1|STEP|Loss: LOSS lr: RATE:   4%|▍         | STEP/900 [00:03<01:10,  1.52s/it]",
    "\rEpoch 0/4 ━━━━╸━━━━━━━━━━━ STEP/900 0:00:03 • 0:01:10 11.52it/s v_num: 3.000 loss: LOSS lr: RATE",
    "\r STEP/900 [=>............................] - ETA: 12s - loss: LOSS - lr: RATE",
    "\r\x1b[1m STEP/900\x1b[0m \x1b[32m━━\x1b[37m━━━━━━━━━━━━━━━━━━\x1b[0m 12s 9ms/step - loss: LOSS - lr: RATE",
    "\rEpoch [1/5]: [STEP/900]   4%|▍         , loss=LOSS, lr=RATE [00:03<01:10]",
    "[step=STEP/900]\n    train/CrossEntropyLoss=LOSS\n    optim/learning_rate_group0=RATE",
    "[batch=STEP/900]:\n\t Train loss/train/total: LOSS\n\t Train lr-AdamW/group0: RATE",
    "---\n| time/ | |\n|  total_timesteps | STEP |\n|    loss | LOSS |\n|    learning_rate | RATE |",
    "-----\n| entropy | 0.4 |\n| loss | LOSS |\n| lr | RATE |\n| step | STEP |\n| wd | 0.1 |\n-----",
    '{"metric": "loss", "step": STEP, "value": LOSS}\n{"metric": "lr", "step": STEP, "value": RATE}',
    "step=STEP tag=train/loss value=LOSS\nstep=STEP tag=train/lr value=RATE",
    "step STEP loss LOSS\nSetting the learning rate to RATE",
    "epoch 3 batch STEP perplexity=LOSS lr=RATE",
    "epoch 7\n\rSteps:   4%|▍         | STEP/900 [00:03<01:10, 11.52it/s, loss=LOSS, lr=RATE]",
    "epoch: 2 | nupdates: STEP | lr: RATE | loss: LOSS",
    "epoch/iter: 2/STEP  total_loss: LOSS  lr: RATE",
    "OrderedDict([('step', STEP), ('loss', LOSS), ('lr', RATE)])",
    "step STEP (loss_of_rank: LOSS) (lr: RATE)",
    "iteration STEP/900\nepoch 1/4\nepoch 4/4\nloss=LOSS lr=RATE",
    "Epoch: 1 Iter/Total: STEP/900 Loss: LOSS LR: RATE",
    "Lr: RATE | Update: 0.004 mean | Epoch: [1][STEP/900] | Loss LOSS",
    "04 Mar 05:06 INFO epoch STEP [train loss: LOSS, lr: RATE]",
    "[1,0]<stdout>:step STEP\n[1,0]<stdout>:loss LOSS lr RATE\n[1,1]<stdout>:loss 9 lr RATE",
    "1.5 b/s, lr:RATE, [1/9:STEP/900] loss:LOSS",
    "step STEP mean kl_loss 0.1, mean loss LOSS, lr RATE",
    "step STEP box_loss 0.1 tot_loss LOSS lr RATE",
    "epoch STEP loss LOSS lr RATE\ncats  f1: 0.5\ndogs  f1: 0.6",
    "Mean loss at step STEP: LOSS\nlr: RATE",
    "inner epoch 3/4 | global step STEP/900 | loss LOSS | lr RATE",
    "step STEP loss LOSS\n2025-03-04 05:06:07 INFO [main.py:9] now at step STEP we use a learning rate RATE",
]
TABLES = [
    ("E    #     LOSS NER  LR    SCORE", "0   STEP   LOSS   RATE   0.5"),
    (
        "Epoch    GPU_mem   box_loss   lr   Size",
        "1/9   2.5G   LOSS   RATE   640:   4%|▍   | STEP/900 [00:03<01:10,  1.52s/it]\nall   49   700   0.9   0.8",
    ),
    ('\ufeff"step";"loss";"lr"', '"STEP";"LOSS";"RATE"'),
    ("#  step   total_loss energy_part_trn     lr", "STEP   LOSS   0.5   RATE"),
    ("step    lr       val/loss    loss", "STEP      RATE                LOSS"),
    ("step,loss,lr", "STEP,LOSS,RATE"),
    ("| Step | Training Loss | LR |\n|---|---|---|", "| STEP | LOSS | RATE |"),
    ("epoch   iteration   main/loss   lr     elapsed_time", "0    STEP   LOSS   RATE   12.5"),
    ("Step\tTraining Loss\tLearning Rate", "STEP\tLOSS\tRATE"),
]
LOSSES, RATES = {10: 2.5, 20: 1.75, 30: 1.25}, {10: 3e-05, 20: 2e-05, 30: 1e-05}


def filled(form):
    lines = []
    for step, loss in LOSSES.items():
        lines.append(
            form.replace("STEP", str(step)).replace("LOSS", str(loss)).replace("RATE", str(RATES[step]))
        )
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(("heading", "form"), [("", form) for form in FORMS] + TABLES)
def test_the_loss_and_learning_rate_are_read_at_their_steps(tmp_path, heading, form):
    found = metrics_of(tmp_path, f"{heading}\n{filled(form)}")
    assert dict(found.loss.points) == LOSSES
    assert dict(found.learning_rate.points) == RATES
    assert found.progress.step == 30


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("tps: 7,282", 7282),
        ("tokens_per_sec: 22.8K", 22800),
        ("1.5M tokens/s", 1.5e6),
        ("Tokens/s/device: 8672.5", 8672.5),
        ("CurrSamplesPerSec=13.5", 13.5),
        ("tok/s 1200 | mfu 3%", 1200),
        ("samples per second: 1.886", 1.886),
        ("Speed: 310.5 samples/sec", 310.5),
        ("Throughput is 408.4 records/second.", 408.4),
    ],
)
def test_throughput(tmp_path, text, value):
    assert metrics_of(tmp_path, filled(f"step STEP | loss LOSS | {text}")).throughput.last == value


@pytest.mark.parametrize(
    "word", ["nan", "NaN", "inf", "Infinity", "-inf", "'nan'", "tensor(nan)", "nan iter time: 3"]
)
def test_a_loss_that_is_not_finite_is_kept(tmp_path, word):
    found = metrics_of(tmp_path, f"step 1 loss: 2.0\nstep 2 loss: {word}\n")
    assert found.loss.points[-1][0] == 2
    assert not math.isfinite(found.loss.last)


NOISE = """\
Namespace(lr=0.1, epochs=10, loss_weight=0.5, step=30)
  loss_scale ...................... 4096
  initial_loss_scale: 65536
learning_rate: 0.001
{'lr': 0.1, 'aux_loss': 0.01, 'amp': True, 'resume': None, 'fused': False}
+ python train.py --lr 0.1 --loss 2
/env/torch/optim/lr_scheduler.py:143: UserWarning: step 1 was called before loss=3
Traceback (most recent call last):
  File "train.py", line 31, in step
    loss = 0.5 * criterion(out, y)
    loss = 0
ValueError: expected loss 3, got 4 at step 7
gpu-1:412:412 [0] NCCL INFO Channel 00/02 : 0 1
Loading checkpoint shards:  50%|█████     | 1/2 [00:03<00:03,  3.10s/it]
Map: 100%|██████████| 900/900 [00:01<00:00, 812.40 examples/s]
torch 2.4.1, 8 GPUs, 124.4M parameters
"""


def test_settings_warnings_and_tracebacks_are_no_curves(tmp_path):
    found = metrics_of(tmp_path, NOISE * 5)
    assert (dict(found.series), found.progress) == ({}, None)
    found = metrics_of(tmp_path, NOISE + filled("step STEP loss LOSS lr RATE") + NOISE)
    assert {name: dict(series.points) for name, series in found.series.items()} == {
        "loss": LOSSES,
        "lr": RATES,
    }
    assert found.progress.step == 30


WITHOUT_TRAINING = [
    "a.cpp:7:2: warning: unused\n    7 |   float loss = 0.5;\na.cpp:9:2: error: no\n    9 |   loss = NAN;",
    "/w/a.py:3: FutureWarning: old\n  loss = 0.5 * f(x)\n/w/a.py:8: UserWarning: old\n  loss = 2 * f(x)",
    "╭─ Traceback (most recent call last) ─╮\n│ 30 │ loss = 1.5 │\n│ 31 │ loss = 0.5 │\n╰──╯",
    "Step 1/4 : FROM debian:12.5\nStep 2/4 : ENV JOBS=4",
    "".join(f"  ━━━━━━━━━━ {size}/{size} MB {size} MB/s eta 0:00:00\n" for size in (1.5, 2.5, 3.5)),
    "# nGpus 1 minBytes 8 step: 2(factor) iters: 20",
    "connect failed with error 111\nconnect failed with error 110",
    "+ STEP=5\n+ LOSS=2",
    "z_loss: 0.001\n" * 8,
    "best_loss: inf",
    "The run stops if the loss is nan\n" * 2,
]


@pytest.mark.parametrize("text", WITHOUT_TRAINING)
def test_a_log_without_training_has_no_curves(tmp_path, text):
    assert not metrics_of(tmp_path, text + "\n").series


def test_a_record_that_starts_at_infinity_is_not_the_loss(tmp_path):
    text = "epoch 1 best_loss inf acc 0.1\nepoch 1: loss improved from inf to 0.5\n"
    assert metrics_of(tmp_path, text).loss is None


def test_slurms_own_step_is_not_the_trainings(tmp_path):
    cancelled = "slurmstepd-a100-1: error: *** STEP 1288.0 ON a100-1 CANCELLED AT 2026-12-31T05:21:37 ***\n"
    found = metrics_of(tmp_path, f"step 1 loss 2.0\nstep 2 loss 1.0\n{cancelled}")
    assert (list(found.series), found.progress.step) == (["loss"], 2)
