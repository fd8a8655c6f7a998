/* Makes one kind of blocking call again and again beside file writes, and fails if one is short or interrupted.
 *
 *   calls KIND VARIANT SEED ROUNDS      in a folder for its files. With no arguments, it names the kinds.
 *
 * A round writes 32 KiB on average, and its call blocks for under a millisecond.
 *
 *   alone      One thread alternates between the write and the call.
 *   children   The same, while its children keep exiting. SIGCHLD has its default action, so it interrupts nothing.
 *   sibling    The main thread writes and has the children, and another thread makes the calls.
 *   handler    As `alone`, with an SA_RESTART handler on a timer. A send may be short, and then the rest follows.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <pty.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* PERIOD is a prime, so that no lost or repeated piece leaves a stream looking right. */
enum { PAGE = 4096, PIECE = 16 << 10, LARGE = 256 << 10, HUGE = 8 << 20, PERIOD = 262147, MESSAGES = 12 };

static char noise[PERIOD + LARGE], *buffer;
static int rounds, near, far, requests[2], source, target;
static bool may_be_short;
static size_t position;
static atomic_size_t *verified;
static atomic_int calls, alarms;
static atomic_bool written;
static _Thread_local unsigned seed;

#define MUST(call) must((long)(call), #call)
#define EXPECT(call, wanted) expect(call, wanted, #call)
#define TIMES_OUT(call) EXPECT((call) < 0 ? errno : 0, EAGAIN)

static long must(long result, const char *what) {
    if (result < 0) err(1, "after %d calls, %s", calls, what);
    return result;
}

static void expect(long result, long wanted, const char *what) {
    if (must(result, what) != wanted) errx(1, "after %d calls, %s gave %ld and not %ld", calls, what, result, wanted);
}

static size_t between(size_t least, size_t most) { return least + rand_r(&seed) % (most - least + 1); }
static size_t large(void) { return between(LARGE / 2, LARGE); }
static struct timespec moment(void) { return (struct timespec){.tv_nsec = between(200, 700) * 1000}; }
static char *stream(size_t offset) { return noise + offset % PERIOD; }

static void verify(const char *data, size_t size, size_t *offset) {
    if (memcmp(data, stream(*offset), size)) errx(1, "wrong bytes among the %zu from %zu on", size, *offset);
    *offset += size;
}

static struct iovec *halves(char *data, size_t size) {
    static struct iovec parts[2];
    parts[0] = (struct iovec){data, size / 2};
    parts[1] = (struct iovec){data + size / 2, size - size / 2};
    return parts;
}

static void reap(void) {
    for (int status; waitpid(-1, &status, WNOHANG) > 0;)
        if (status) errx(1, "a child ended with status %#x", status);
}

/* Peers. Each is a process that does no file I/O, so it runs on while the caller is held. */

static void start_peer(void (*work)(void), int flags) {
    if (MUST(syscall(SYS_clone, SIGCHLD | flags, 0, 0, 0, 0))) return;
    MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
    work();
}

static void dawdle(void) {
    if (between(0, 9) == 0) usleep(50);
}

static void drain(void) {
    for (char data[2 * PIECE];; dawdle()) {
        ssize_t size = read(far, data, sizeof data);
        if (size <= 0) _exit(1);
        verify(data, size, &position);
        *verified = position;
    }
}

static void give(size_t size) {
    if (write(far, stream(position), size) != (ssize_t)size) _exit(1);
    position += size;
}

static void feed(void) {
    for (;; dawdle()) give(PIECE);
}

static bool sleeps(pid_t thread) {
    char text[256] = {0};
    sprintf(text, "/proc/%d/task/%d/stat", getppid(), thread);
    int file = MUST(open(text, O_RDONLY));
    MUST(read(file, text, sizeof text - 1));
    close(file);
    return strstr(text, ") S ");
}

/* An answer that came during a hold would hide that the wait for it was interrupted. */
static void answer(void) {
    for (pid_t thread; read(requests[0], &thread, sizeof thread) > 0; give(PAGE)) {
        do usleep(between(200, 600));
        while (!sleeps(thread));
    }
    _exit(1);
}

/* Channels. Their buffers are smaller than one transfer, which therefore blocks part of the way through. */

static void set_option(int socket, int level, int name, int value) {
    MUST(setsockopt(socket, level, name, &value, sizeof value));
}

static void pipe_between(int *reader, int *writer) {
    int ends[2];
    MUST(pipe(ends));
    *reader = ends[0], *writer = ends[1];
}

static void pipe_out(void) { pipe_between(&far, &near); }

static void socket_pair(int type) {
    int ends[2];
    MUST(socketpair(AF_UNIX, type, 0, ends));
    for (int i = 0; i < 2; i++) set_option(ends[i], SOL_SOCKET, SO_SNDBUF, 2 * PIECE);
    near = ends[0], far = ends[1];
}

static void unix_stream(void) { socket_pair(SOCK_STREAM); }
static void unix_packets(void) { socket_pair(SOCK_SEQPACKET); }

static void impatient_socket(void) {
    unix_stream();
    MUST(setsockopt(near, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 60}, sizeof(struct timeval)));
}

static int tcp_socket(void) {
    int made = MUST(socket(AF_INET, SOCK_STREAM, 0));
    set_option(made, SOL_SOCKET, SO_SNDBUF, 2 * PIECE);
    set_option(made, SOL_SOCKET, SO_RCVBUF, 2 * PIECE);
    /* With segments as large as the buffers, transfers would wait for delayed ACKs. */
    set_option(made, IPPROTO_TCP, TCP_MAXSEG, PIECE / 2);
    set_option(made, IPPROTO_TCP, TCP_NODELAY, 1);
    return made;
}

static void tcp(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = tcp_socket();
    MUST(bind(listener, (void *)&address, size));
    MUST(listen(listener, 1));
    MUST(getsockname(listener, (void *)&address, &size));
    MUST(connect(near = tcp_socket(), (void *)&address, size));
    far = MUST(accept(listener, NULL, NULL));
}

static void terminal(void) {
    struct termios raw = {0};
    cfmakeraw(&raw);
    MUST(openpty(&far, &near, NULL, &raw, NULL));
}

static int new_file(const char *name) { return MUST(open(name, O_RDWR | O_CREAT | O_TRUNC, 0644)); }

static void files(void) {
    source = new_file("source"), target = new_file("target");
    EXPECT(write(source, noise, sizeof noise), sizeof noise);
}

static void files_and_socket(void) { files(), unix_stream(); }
static void files_and_pipe(void) { files(), pipe_between(&near, &far); }
static void zero(void) { near = MUST(open("/dev/zero", O_RDONLY)); }
static void urandom(void) { near = MUST(open("/dev/urandom", O_RDONLY)); }

/* Sending. The peer verifies the stream. */

static ssize_t by_write(size_t size) { return write(near, stream(position), size); }
static ssize_t by_writev(size_t size) { return writev(near, halves(stream(position), size), 2); }
static ssize_t by_send(size_t size) { return send(near, stream(position), size, 0); }
static ssize_t by_sendfile(size_t size) { return sendfile(near, source, &(off_t){position % PERIOD}, size); }

static ssize_t by_sendmsg(size_t size) {
    return sendmsg(near, &(struct msghdr){.msg_iov = halves(stream(position), size), .msg_iovlen = 2}, 0);
}

static void put(ssize_t (*sender)(size_t), size_t size) {
    for (size_t sent; size; size -= sent, position += sent) {
        sent = MUST(sender(size));
        if (!may_be_short) EXPECT(sent, size);
    }
}

static void call_write(void) { put(by_write, large()); }
static void call_writev(void) { put(by_writev, large()); }
static void call_send(void) { put(by_send, large()); }
static void call_sendmsg(void) { put(by_sendmsg, large()); }
static void call_sendfile(void) { put(by_sendfile, large()); }
static void call_pty_write(void) { put(by_write, between(2 * PIECE, 3 * PIECE)); }

static struct mmsghdr *messages(char *data) {
    static struct iovec parts[MESSAGES];
    static struct mmsghdr all[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        parts[i] = (struct iovec){data + i * PIECE, PIECE};
        all[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &parts[i], .msg_iovlen = 1}};
    }
    return all;
}

static void call_sendmmsg(void) {
    EXPECT(sendmmsg(near, messages(stream(position)), MESSAGES, 0), MESSAGES);
    position += MESSAGES * PIECE;
}

/* Receiving and copying. */

static void call_recv(void) {
    size_t size = large();
    EXPECT(recv(near, buffer, size, MSG_WAITALL), size);
    verify(buffer, size, &position);
}

static void call_recvmsg(void) {
    size_t size = large();
    EXPECT(recvmsg(near, &(struct msghdr){.msg_iov = halves(buffer, size), .msg_iovlen = 2}, MSG_WAITALL), size);
    verify(buffer, size, &position);
}

static void call_recvmmsg(void) {
    EXPECT(recvmmsg(near, messages(buffer), MESSAGES, 0, NULL), MESSAGES);
    verify(buffer, MESSAGES * PIECE, &position);
}

static void ask(void) { EXPECT(write(requests[1], &(pid_t){gettid()}, sizeof(pid_t)), sizeof(pid_t)); }

static void call_recv_answer(void) {
    ask();
    EXPECT(recv(near, buffer, PAGE, 0), PAGE);
    verify(buffer, PAGE, &position);
}

static void verify_target(size_t size) {
    EXPECT(pread(target, buffer, size, 0), size);
    verify(buffer, size, &position);
}

static void call_splice(void) {
    ask();
    EXPECT(splice(near, NULL, target, &(loff_t){0}, PAGE, 0), PAGE);
    verify_target(PAGE);
}

static void call_copy_file_range(void) {
    size_t size = large();
    EXPECT(copy_file_range(source, &(loff_t){position % PERIOD}, target, &(loff_t){0}, size, 0), size);
    verify_target(size);
}

/* These never sleep, but look for a signal after each page. */

static void read_whole(size_t size) {
    if (between(0, 1)) EXPECT(read(near, buffer, size), size);
    else EXPECT(readv(near, halves(buffer, size), 2), size);
}

static void call_read_zero(void) { read_whole(between(HUGE / 2, HUGE)); }
static void call_read_urandom(void) { read_whole(large()); }

static void call_getrandom(void) {
    size_t size = large();
    EXPECT(syscall(SYS_getrandom, buffer, size, 0), size);
}

/* Waiting. */

static int timers[2], poller, semaphore, uring;
static aio_context_t aio;
static struct io_uring_params ring;
static char *queues;
static struct io_uring_sqe *entries;

static void make_timers(void) {
    for (int i = 0; i < 2; i++) timers[i] = MUST(timerfd_create(CLOCK_MONOTONIC, 0));
}

/* The first is ready at once, so an interrupted wait for both returns one and no error. */
static void set_timers(void) {
    MUST(timerfd_settime(timers[0], 0, &(struct itimerspec){.it_value.tv_nsec = 1}, NULL));
    MUST(timerfd_settime(timers[1], 0, &(struct itimerspec){.it_value = moment()}, NULL));
}

static void make_poller(void) {
    make_timers();
    poller = MUST(epoll_create1(0));
    MUST(epoll_ctl(poller, EPOLL_CTL_ADD, timers[1], &(struct epoll_event){.events = EPOLLIN}));
}

static void call_epoll_wait(void) {
    set_timers();
    EXPECT(epoll_wait(poller, &(struct epoll_event){0}, 1, between(0, 1) ? 60000 : -1), 1);
}

static void call_poll(void) {
    set_timers();
    EXPECT(poll(&(struct pollfd){.fd = timers[1], .events = POLLIN}, 1, 60000), 1);
}

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void wait_out(void (*waiter)(const struct timespec *)) {
    struct timespec time = moment();
    long end = nanoseconds() + time.tv_nsec;
    waiter(&time);
    if (nanoseconds() < end) errx(1, "after %d calls, a wait ended early", calls);
}

static void in_nanosleep(const struct timespec *time) { MUST(nanosleep(time, NULL)); }

static void in_sigtimedwait(const struct timespec *time) {
    sigset_t never;
    sigemptyset(&never);
    sigaddset(&never, SIGUSR1);
    TIMES_OUT(sigtimedwait(&never, NULL, time));
}

static void in_semtimedop(const struct timespec *time) {
    TIMES_OUT(semtimedop(semaphore, &(struct sembuf){.sem_op = -1}, 1, time));
}

static void call_nanosleep(void) { wait_out(in_nanosleep); }
static void call_sigtimedwait(void) { wait_out(in_sigtimedwait); }
static void call_semtimedop(void) { wait_out(in_semtimedop); }
static void remove_semaphore(void) { semctl(semaphore, 0, IPC_RMID); }

static void make_semaphore(void) {
    semaphore = MUST(semget(IPC_PRIVATE, 1, 0600));
    atexit(remove_semaphore);
}

static void make_aio(void) {
    make_timers();
    MUST(syscall(SYS_io_setup, 2, &aio));
}

static void call_io_getevents(void) {
    struct io_event events[2];
    set_timers();
    for (int i = 0; i < 2; i++) {
        struct iocb request = {.aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = timers[i], .aio_buf = POLLIN};
        EXPECT(syscall(SYS_io_submit, aio, 1, &(struct iocb *){&request}), 1);
    }
    EXPECT(syscall(SYS_io_getevents, aio, 2, 2, events, NULL), 2);
}

static void *map(size_t size, int flags, int file, off_t offset) {
    return (void *)MUST(mmap(NULL, size, PROT_READ | PROT_WRITE, flags, file, offset));
}

static void make_ring(void) {
    pipe_between(&near, &far);
    uring = MUST(syscall(SYS_io_uring_setup, 2, &ring));
    queues = map(ring.sq_off.array + 2 * sizeof(unsigned), MAP_SHARED, uring, IORING_OFF_SQ_RING);
    entries = map(2 * sizeof *entries, MAP_SHARED, uring, IORING_OFF_SQES);
}

static atomic_uint *in_ring(unsigned offset) { return (atomic_uint *)(queues + offset); }

/* Once it has submitted, the call reports success even if its wait is interrupted. */
static void call_io_uring_enter(void) {
    ask();
    entries[0] = (struct io_uring_sqe){.opcode = IORING_OP_NOP};
    entries[1] = (struct io_uring_sqe){
        .opcode = IORING_OP_READ, .fd = near, .addr = (size_t)buffer, .len = PAGE, .user_data = PAGE};
    for (int i = 0; i < 2; i++) in_ring(ring.sq_off.array)[i] = i;
    *in_ring(ring.sq_off.tail) += 2;
    EXPECT(syscall(SYS_io_uring_enter, uring, 2, 2, IORING_ENTER_GETEVENTS, NULL, 0), 2);
    unsigned completions = *in_ring(ring.cq_off.tail) - *in_ring(ring.cq_off.head);
    EXPECT(completions, 2);
    for (int i = 0; i < 2; i++) {
        unsigned index = (*in_ring(ring.cq_off.head))++ % ring.cq_entries;
        struct io_uring_cqe *done = (struct io_uring_cqe *)(queues + ring.cq_off.cqes) + index;
        EXPECT(done->res, done->user_data);
    }
    verify(buffer, PAGE, &position);
}

/* Few ioctls block without a device or privileges. This one waits for the peer's next getppid. */
static void notify(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
    MUST(write(requests[1], &listener, sizeof listener));
    for (MUST(listener);; getppid()) usleep(between(200, 600));
}

static void make_listener(void) {
    start_peer(notify, CLONE_FILES);
    EXPECT(read(requests[0], &near, sizeof near), sizeof near);
}

static void call_ioctl(void) {
    struct seccomp_notif notice = {0};
    MUST(ioctl(near, SECCOMP_IOCTL_NOTIF_RECV, &notice));
    MUST(ioctl(near, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){.id = notice.id}));
}

static const struct kind {
    const char *name;
    void (*call)(void), (*prepare)(void), (*peer)(void);
} kinds[] = {
    {"pipe-write", call_write, pipe_out, drain},
    {"pipe-writev", call_writev, pipe_out, drain},
    {"unix-write", call_write, unix_stream, drain},
    {"unix-send", call_send, unix_stream, drain},
    {"unix-sendmsg", call_sendmsg, unix_stream, drain},
    {"tcp-write", call_write, tcp, drain},
    {"tcp-send", call_send, tcp, drain},
    {"tcp-sendmsg", call_sendmsg, tcp, drain},
    {"pty-write", call_pty_write, terminal, drain},
    {"sendfile", call_sendfile, files_and_socket, drain},
    {"sendmmsg", call_sendmmsg, unix_packets, drain},
    {"recv-waitall", call_recv, unix_stream, feed},
    {"recvmsg-waitall", call_recvmsg, tcp, feed},
    {"recvmmsg", call_recvmmsg, unix_packets, feed},
    {"recv-timeout", call_recv_answer, impatient_socket, answer},
    {"splice", call_splice, files_and_pipe, answer},
    {"copy_file_range", call_copy_file_range, files, NULL},
    {"read-zero", call_read_zero, zero, NULL},
    {"read-urandom", call_read_urandom, urandom, NULL},
    {"getrandom", call_getrandom, NULL, NULL},
    {"epoll_wait", call_epoll_wait, make_poller, NULL},
    {"poll", call_poll, make_timers, NULL},
    {"nanosleep", call_nanosleep, NULL, NULL},
    {"sigtimedwait", call_sigtimedwait, NULL, NULL},
    {"semtimedop", call_semtimedop, make_semaphore, NULL},
    {"io_getevents", call_io_getevents, make_aio, NULL},
    {"io_uring_enter", call_io_uring_enter, make_ring, answer},
    {"ioctl", call_ioctl, make_listener, NULL},
    {0},
}, *kind;

/* It goes on until the writer is done, so that no hold finds it elsewhere. */
static void *keep_calling(void *first_seed) {
    for (seed = (size_t)first_seed; calls < rounds || !written; calls++) kind->call();
    return NULL;
}

/* It lives long enough to exit during a hold. */
static void start_child(void) {
    size_t microseconds = between(0, 20000);
    reap();
    if (MUST(fork())) return;
    usleep(microseconds);
    _exit(0);
}

static void count_alarm(int signal) {
    (void)signal;
    alarms++;
}

static void start_alarms(void) {
    MUST(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm, .sa_flags = SA_RESTART}, NULL));
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 700}, {0, 700}}, NULL));
}

static void verify_file(int file, size_t size) {
    EXPECT(lseek(file, 0, SEEK_END), size);
    for (size_t offset = 0; offset < size;) verify(buffer, MUST(pread(file, buffer, LARGE, offset)), &offset);
}

int main(int count, char **words) {
    if (count != 5) {
        for (kind = kinds; kind->name; kind++) puts(kind->name);
        return count != 1;
    }
    for (kind = kinds; strcmp(kind->name, words[1]);)
        if (!(++kind)->name) errx(2, "no kind %s", words[1]);
    bool sibling = !strcmp(words[2], "sibling"), children = sibling || !strcmp(words[2], "children");
    may_be_short = !strcmp(words[2], "handler");
    if (!children && !may_be_short && strcmp(words[2], "alone")) errx(2, "no variant %s", words[2]);
    seed = atoi(words[3]), rounds = atoi(words[4]);

    for (size_t i = 0; i < sizeof noise; i++) noise[i] = i < PERIOD ? (char)between(0, 255) : noise[i - PERIOD];
    /* Shared, so that a fork does not make each page fault again. */
    buffer = map(HUGE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    verified = map(sizeof *verified, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    MUST(pipe(requests));
    if (kind->prepare) kind->prepare();
    if (kind->peer) start_peer(kind->peer, 0), close(far);
    if (may_be_short) start_alarms();

    pthread_t caller;
    if (sibling) EXPECT(pthread_create(&caller, NULL, keep_calling, (void *)(size_t)seed), 0);
    int file = new_file("load");
    size_t total = 0;
    for (int round = 0; round < rounds; round++) {
        size_t size = between(PIECE, 3 * PIECE);
        if (children) start_child();
        EXPECT(write(file, stream(total), size), size);
        total += size;
        if (sibling) MUST(usleep(300));
        else kind->call(), calls++;
    }
    written = true;
    if (sibling) pthread_join(caller, NULL);

    for (; kind->peer == drain && *verified < position; usleep(1000)) reap();
    if (kind->peer == drain) EXPECT(*verified, position);
    if (may_be_short && !alarms) errx(1, "the handler never ran");
    verify_file(file, total);
    printf("%zu\n", total);
}
