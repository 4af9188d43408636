//! The part of libfabric's ABI that we use, under its own names. A test compares it with the headers.
//!
//! Tables of operations are declared as far as the last entry that we call.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64),)*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*

        #[cfg(test)]
        const LAYOUTS: &[tests::Layout] = &[$(tests::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$(
                (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
            )*],
        },)*];
    };
}

/// A pointer that we neither follow nor call.
type Unused = *const c_void;
type Void = *mut c_void;

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_TAGGED: u64 = 1 << 3;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT: u64 = 1 << 25;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_SOURCE: u64 = 1 << 57;

    FI_CONTEXT2: u64 = 1 << 52;
    FI_RX_CQ_DATA: u64 = 1 << 56;
    FI_MSG_PREFIX: u64 = 1 << 58;
    FI_CONTEXT: u64 = 1 << 59;

    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;

    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN: u32 = 2;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_ADDR_STR: u32 = 9;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_KEY_NOTAVAIL: u64 = u64::MAX;
    FI_SHARED_CONTEXT: usize = usize::MAX;

    FI_EP_MSG: c_int = 1;
    FI_EP_DGRAM: c_int = 2;
    FI_EP_RDM: c_int = 3;

    FI_PROTO_RDMA_CM_IB_RC: u32 = 1;
    FI_PROTO_IWARP: u32 = 2;
    FI_PROTO_IB_UD: u32 = 3;
    FI_PROTO_SOCK_TCP: u32 = 6;
    FI_PROTO_RXM: u32 = 11;
    FI_PROTO_RXD: u32 = 12;
    FI_PROTO_SHM: u32 = 16;
    FI_PROTO_RDMA_CM_IB_XRC: u32 = 19;
    FI_PROTO_RXM_TCP: u32 = 22;
    FI_PROTO_XNET: u32 = 25;

    FI_ORDER_SAS: u64 = 1 << 8;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_CQ_FORMAT_TAGGED: c_int = 4;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_CONNREQ: u32 = 1;
    FI_CONNECTED: u32 = 2;
    FI_SHUTDOWN: u32 = 3;

    FI_EOTHER: c_int = 256;
    FI_EAVAIL: c_int = 259;
    FI_ETRUNC: c_int = 265;
    FI_ENOKEY: c_int = 266;
}

structs! {
    fid { fclass: usize, context: Void, ops: *const fi_ops }
    fid_fabric { fid: fid, ops: *const fi_ops_fabric, api_version: u32 }
    fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    fid_av { fid: fid, ops: *const fi_ops_av }
    fid_cq { fid: fid, ops: *const fi_ops_cq }
    fid_eq { fid: fid, ops: *const fi_ops_eq }
    fid_mr { fid: fid, mem_desc: Void, key: u64 }
    fid_pep { fid: fid, ops: Unused, cm: *const fi_ops_cm }
    fid_ep {
        fid: fid, ops: Unused, cm: *const fi_ops_cm, msg: *const fi_ops_msg,
        rma: *const fi_ops_rma, tagged: *const fi_ops_tagged, atomic: Unused,
        collective: Unused,
    }
    fid_nic {
        fid: fid, device_attr: Unused, bus_attr: Unused, link_attr: *const fi_link_attr,
        prov_attr: Unused,
    }

    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: Void, dest_addr: Void, handle: *mut fid,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *const fid_nic,
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: Void,
    }
    fi_domain_attr {
        domain: Unused, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize,
        rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize, max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64,
        auth_key: Void, auth_key_size: usize, max_err_data: usize, mr_cnt: usize, tclass: u32,
    }
    fi_fabric_attr {
        fabric: Unused, name: *mut c_char, prov_name: *mut c_char, prov_version: u32,
        api_version: u32,
    }
    fi_link_attr {
        address: Unused, mtu: usize, speed: usize, state: c_int, network_type: *const c_char,
    }
    fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Unused,
        map_addr: Unused, flags: u64,
    }
    fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int,
        wait_cond: c_int, wait_set: Unused,
    }
    fi_eq_attr {
        size: usize, flags: u64, wait_obj: c_int, signaling_vector: c_int, wait_set: Unused,
    }

    fi_context2 { internal: [usize; 8] }
    fi_cq_msg_entry { op_context: Void, flags: u64, len: usize }
    fi_cq_tagged_entry { op_context: Void, flags: u64, len: usize, buf: Unused, data: u64, tag: u64 }
    fi_cq_err_entry {
        op_context: Void, flags: u64, len: usize, buf: Unused, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: Void, err_data_size: usize,
    }
    fi_eq_cm_entry { fid: *mut fid, info: *mut fi_info }
    fi_eq_err_entry {
        fid: *mut fid, context: Unused, data: u64, err: c_int, prov_errno: c_int, err_data: Void,
        err_data_size: usize,
    }
    fi_msg {
        msg_iov: *const libc::iovec, desc: *mut Void, iov_count: usize, addr: u64, context: Void,
        data: u64,
    }
    fi_msg_tagged {
        msg_iov: *const libc::iovec, desc: *mut Void, iov_count: usize, addr: u64, tag: u64,
        ignore: u64, context: Void, data: u64,
    }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_msg_rma {
        msg_iov: *const libc::iovec, desc: *mut Void, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: Void, data: u64,
    }

    fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Void) -> c_int,
    }
    fi_ops_fabric {
        size: usize,
        domain: Open<fid_fabric, fi_info, fid_domain>,
        passive_ep: Open<fid_fabric, fi_info, fid_pep>,
        eq_open: Open<fid_fabric, fi_eq_attr, fid_eq>,
        wait_open: Unused,
        trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
    }
    fi_ops_domain {
        size: usize,
        av_open: Open<fid_domain, fi_av_attr, fid_av>,
        cq_open: Open<fid_domain, fi_cq_attr, fid_cq>,
        endpoint: Open<fid_domain, fi_info, fid_ep>,
        scalable_ep: Unused, cntr_open: Unused, poll_open: Unused, stx_ctx: Unused,
        srx_ctx: Open<fid_domain, fi_rx_attr, fid_ep>,
    }
    fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(
            *mut fid, Void, usize, u64, u64, u64, u64, *mut *mut fid_mr, Void,
        ) -> c_int,
    }
    fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Void) -> c_int,
        insertsvc: Unused, insertsym: Unused,
        remove: unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> c_int,
    }
    fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        readfrom: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_tagged_entry, usize, *mut u64) -> isize,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
        sread: Unused, sreadfrom: Unused, signal: Unused,
        strerror: unsafe extern "C" fn(
            *mut fid_cq, c_int, Void, *mut c_char, usize,
        ) -> *const c_char,
    }
    fi_ops_eq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_eq, *mut u32, Void, usize, u64) -> isize,
        readerr: unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize,
    }
    fi_ops_cm {
        size: usize,
        setname: Unused,
        getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
        getpeer: Unused,
        connect: unsafe extern "C" fn(*mut fid_ep, *const u8, *const u8, usize) -> c_int,
        listen: unsafe extern "C" fn(*mut fid_pep) -> c_int,
        accept: unsafe extern "C" fn(*mut fid_ep, *const u8, usize) -> c_int,
        reject: unsafe extern "C" fn(*mut fid_pep, *mut fid, *const u8, usize) -> c_int,
        shutdown: unsafe extern "C" fn(*mut fid_ep, u64) -> c_int,
    }
    fi_ops_msg {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Void, u64, Void) -> isize,
        recvv: Unused, recvmsg: Unused, send: Unused, sendv: Unused,
        sendmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize,
        inject: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, u64) -> isize,
        senddata: Unused,
        injectdata: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, u64, u64) -> isize,
    }
    fi_ops_tagged {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Void, u64, u64, u64, Void) -> isize,
        recvv: Unused, recvmsg: Unused, send: Unused, sendv: Unused,
        sendmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_tagged, u64) -> isize,
        inject: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, u64, u64) -> isize,
    }
    fi_ops_rma {
        size: usize,
        read: Unused, readv: Unused,
        readmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
        write: Unused, writev: Unused,
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
    }
}

/// The shape of every call that opens an object under a parent.
pub type Open<Parent, Attributes, Child> =
    unsafe extern "C" fn(*mut Parent, *mut Attributes, *mut *mut Child, Void) -> c_int;

#[cfg(test)]
mod tests {
    use std::fmt::Write as _;
    use std::io::Write as _;
    use std::process::{Command, Output, Stdio};

    use super::{CONSTANTS, LAYOUTS};

    pub struct Layout {
        pub name: &'static str,
        pub size: usize,
        /// Each field's name, offset and size.
        pub fields: &'static [(&'static str, usize, usize)],
    }

    fn compile(assertions: &str) -> std::io::Result<Output> {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let includes = ["stddef", "rdma/fi_cm", "rdma/fi_rma", "rdma/fi_tagged", "rdma/fi_errno"];
        let source = includes.map(|name| format!("#include <{name}.h>\n")).concat() + assertions;
        compiler.stdin.take().unwrap().write_all(source.as_bytes())?;
        compiler.wait_with_output()
    }

    #[test]
    #[ignore = "needs libfabric's headers and cc"]
    fn every_size_offset_and_constant_matches_the_headers() {
        // Later headers append to structures that the symbol versions we load keep as they were.
        let same_abi = "_Static_assert(FI_MAJOR_VERSION == 1 && FI_MINOR_VERSION == 17, \"\");";
        let exact = [same_abi, ""]
            .iter()
            .position(|probe| compile(probe).is_ok_and(|output| output.status.success()))
            .expect("install libfabric-dev and cc");
        let mut source = String::new();
        let mut assert = |claim| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
        for (name, value) in CONSTANTS {
            assert(format!("(uint64_t) ({name}) == {value}ULL"));
        }
        for Layout { name, size, fields } in LAYOUTS {
            let relation = if exact == 0 && !name.starts_with("fi_ops") { "==" } else { ">=" };
            assert(format!("sizeof(struct {name}) {relation} {size}"));
            for (field, offset, size) in *fields {
                let field = field.trim_start_matches("r#");
                assert(format!("offsetof(struct {name}, {field}) == {offset}"));
                assert(format!("sizeof(((struct {name} *) 0)->{field}) == {size}"));
            }
        }
        let output = compile(&source).unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
