"""Find what this machine has (`gather`) and what is wrong with it (`judge`).

Importing this package does not import torch.
"""

from megatron_ext.doctor.machine import gather as gather
from megatron_ext.doctor.verdict import judge as judge
