import torch
from accelerate import Accelerator
from common import ON_GPU, ROWS, errors, make_model, make_optimizer, note, save
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=not ON_GPU)
model = make_model()
optimizer = make_optimizer(model)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=ROWS)
loader, scored = DataLoader(range(ROWS), 2, shuffle=True), DataLoader(range(ROWS - 1), 2)
model, optimizer, scheduler, loader, scored = accelerator.prepare(model, optimizer, scheduler, loader, scored)
for epoch in range(2):
    for index, rows in enumerate(loader):
        note(epoch * len(loader) + index, rows, optimizer)
        optimizer.zero_grad()
        accelerator.backward(errors(model, rows).mean())
        optimizer.step()
        scheduler.step()
with torch.no_grad():
    gathered = torch.cat([accelerator.gather_for_metrics(errors(model, rows)) for rows in scored])
save(accelerator.unwrap_model(model), loss=gathered.mean().item(), scored=len(gathered))
