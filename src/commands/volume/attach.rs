//! What to paste into QEMU or libvirt. With these lines a guest waits out a kill of the daemon.

use iofair::control::volumes::{Listed, Listing};
use iofair::text::{markup, printable};
use iofair_disk::shell_word;

/// For how long QEMU holds its NBD requests while the daemon is away.
const RECONNECT_SECONDS: u32 = 600;

pub fn instructions(name: &str, volume: &Listed, listing: &Listing) -> String {
    let mut sections =
        Vec::from_iter(volume.vhost_user.iter().flat_map(|socket| over_vhost_user(name, socket)));
    let addresses = || listing.listen.iter().zip(&volume.nbd);
    if let Some((address, uri)) =
        addresses().find(|(it, _)| it.starts_with('/')).or_else(|| addresses().next())
    {
        sections.extend(over_nbd(name, address, uri, volume.read_only));
    }
    sections.extend(volume.ublk.iter().map(|device| ("On this host", vec![device.clone()])));
    let section = |(heading, lines): &Section| {
        format!(
            "\n{heading}:\n{}",
            lines.iter().map(|line| format!("  {}\n", printable(line))).collect::<String>()
        )
    };
    sections.iter().map(section).collect()
}

/// A heading, and the lines to paste.
type Section = (&'static str, Vec<String>);

fn over_vhost_user(name: &str, socket: &str) -> [Section; 2] {
    // An id may hold few characters, and must differ from that of the VM's other disks.
    let escape = |it: u8| {
        if it.is_ascii_alphanumeric() || it == b'-' { char::from(it).into() } else { format!("_{it:02x}") }
    };
    let id = format!("iofair-{}", name.bytes().map(escape).collect::<String>());
    let chardev = format!("socket,id={id},path={},reconnect=1", socket.replace(',', ",,"));
    let qemu = vec![
        "-m 4G -object memory-backend-memfd,id=ram,size=4G,share=on -machine memory-backend=ram \\"
            .to_owned(),
        format!("-chardev {} -device vhost-user-blk-pci,chardev={id}", shell_word(&chardev)),
    ];
    let libvirt = vec![
        "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>".to_owned(),
        "<disk type='vhostuser' device='disk'>".to_owned(),
        "  <driver name='qemu' type='raw'/>".to_owned(),
        format!("  <source type='unix' path='{}'>", markup(socket)),
        "    <reconnect enabled='yes' timeout='1'/>".to_owned(),
        "  </source>".to_owned(),
        "  <target dev='vda' bus='virtio'/>".to_owned(),
        "</disk>".to_owned(),
    ];
    [
        ("QEMU, over vhost-user (with the VM's memory for 4G; from QEMU 9.2 on, reconnect-ms=1000)", qemu),
        ("libvirt, over vhost-user (the first element in <domain>, the second in <devices>)", libvirt),
    ]
}

fn over_nbd(name: &str, address: &str, uri: &str, is_read_only: bool) -> [Section; 2] {
    let has_tls = uri.starts_with("nbds");
    let options = [(has_tls, ",file.tls-creds=tls"), (is_read_only, ",readonly=on")];
    let options: String =
        options.iter().filter(|(is_needed, _)| *is_needed).map(|(_, option)| *option).collect();
    let file = uri.replacen("nbds:", "nbd:", 1);
    let drive = format!("file={file},file.reconnect-delay={RECONNECT_SECONDS},format=raw,if=virtio{options}");
    let mut qemu = Vec::from_iter(
        has_tls.then(|| "-object tls-creds-x509,id=tls,endpoint=client,dir=FOLDER \\".to_owned()),
    );
    qemu.push(format!("-drive {}", shell_word(&drive)));
    let host = match address.rsplit_once(':').filter(|_| !address.starts_with('/')) {
        Some((host, port)) => format!("name='{}' port='{port}'", host.trim_matches(['[', ']'])),
        None => format!("transport='unix' socket='{}'", markup(address)),
    };
    let mut libvirt = vec![
        "<disk type='network' device='disk'>".to_owned(),
        "  <driver name='qemu' type='raw'/>".to_owned(),
        format!(
            "  <source protocol='nbd' name='{}'{}>",
            markup(name),
            if has_tls { " tls='yes'" } else { "" }
        ),
        format!("    <host {host}/>"),
        format!("    <reconnect delay='{RECONNECT_SECONDS}'/>"),
        "  </source>".to_owned(),
        "  <target dev='vda' bus='virtio'/>".to_owned(),
    ];
    libvirt
        .extend(is_read_only.then(|| "  <readonly/>".to_owned()).into_iter().chain(["</disk>".to_owned()]));
    [
        ("QEMU, over NBD", qemu),
        ("libvirt, over NBD (before 9.2 it does not reconnect, so use vhost-user there)", libvirt),
    ]
}
