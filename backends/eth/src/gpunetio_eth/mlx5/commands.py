"""The firmware's commands for Ethernet queues, with the names and places that their fields have in mlx5_ifc.h."""

from gpunetio_verbs_open.mlx5 import commands

Command, within = commands.Command, commands.within

READY, ERROR = 1, 3  # states of an SQ or RQ, which starts in 0
CYCLIC = 1  # a kind of work queue
STAMP_FORMATS = {"cycles": 0, "real_time": 2}
OFFERED_STAMPS = [{"cycles"}, {"real_time"}, {"cycles", "real_time"}, set()]  # by the value of the capability
CURRENT_GENERAL = 1  # which capabilities to ask for

WORK_QUEUE = {
    "wq_type": (0x0, 4),
    "pd": (0x48, 24),
    "uar_page": (0x68, 24),
    "dbr_addr": (0x80, 64),
    "log_wq_stride": (0x10C, 4),
    "log_wq_sz": (0x11B, 5),
    "dbr_umem_valid": (0x120, 1),
    "wq_umem_valid": (0x121, 1),
    "dbr_umem_id": (0x140, 32),
    "wq_umem_id": (0x160, 32),
}
_QUEUE = {"state": (0x8, 4), "ts_format": (0x1A, 2), "cqn": (0x48, 24), **within(0x180, WORK_QUEUE)}
SQ_CONTEXT = _QUEUE | {"flush_in_error_en": (0x3, 1), "tis_lst_sz": (0x100, 16), "tis_num_0": (0x168, 24)}
RQ_CONTEXT = _QUEUE | {"vsd": (0x3, 1), "flush_in_error_en": (0xD, 1)}
TIS_CONTEXT = {"transport_domain": (0x128, 24)}
TIR_CONTEXT = {"inline_rqn": (0xE8, 24), "transport_domain": (0x128, 24)}

_NUMBER = (0x48, 24)
_SQ, _RQ = within(0x100, SQ_CONTEXT), within(0x100, RQ_CONTEXT)
_STAMPS = within(0x80, {"sq_ts_format": (0x440, 2), "rq_ts_format": (0x442, 2)})

QUERY_HCA_CAP = Command("QUERY_HCA_CAP", 0x100, 16, {"op_mod": (0x30, 16)}, _STAMPS, 16 + 4096)
ALLOC_TRANSPORT_DOMAIN = Command("ALLOC_TRANSPORT_DOMAIN", 0x816, 16, {}, {"transport_domain": _NUMBER})
CREATE_TIR = Command("CREATE_TIR", 0x900, 272, within(0x100, TIR_CONTEXT))
CREATE_SQ = Command("CREATE_SQ", 0x904, 272, _SQ, {"sqn": _NUMBER})
MODIFY_SQ = Command("MODIFY_SQ", 0x905, 272, {"sqn": _NUMBER, "state": _SQ["state"]})
QUERY_SQ = Command("QUERY_SQ", 0x907, 16, {"sqn": _NUMBER}, {"state": _SQ["state"]}, 272)
CREATE_RQ = Command("CREATE_RQ", 0x908, 272, _RQ, {"rqn": _NUMBER})
MODIFY_RQ = Command("MODIFY_RQ", 0x909, 272, {"rqn": _NUMBER, "state": _RQ["state"]})
CREATE_TIS = Command("CREATE_TIS", 0x912, 192, within(0x100, TIS_CONTEXT), {"tisn": _NUMBER})
ALLOC_FLOW_COUNTER = Command("ALLOC_FLOW_COUNTER", 0x939, 16, {}, {"flow_counter_id": (0x40, 32)})
QUERY_FLOW_COUNTER = Command(
    "QUERY_FLOW_COUNTER", 0x93B, 32, {"flow_counter_id": (0xE0, 32)}, {"packets": (0x80, 64)}, 32
)
