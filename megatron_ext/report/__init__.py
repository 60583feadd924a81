"""Write one self-contained HTML page about one or more runs, without torch."""

from megatron_ext.report.page import write_report as write_report
