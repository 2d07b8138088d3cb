/* Each part of the interface, used well and badly, on the tiny model that is its argument. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <whipcrack.h>

#define EXPECT(holds) expect(holds, __LINE__)
#define OK(call) EXPECT((call) == WHIP_OK)
#define FAILS(call, status, part) EXPECT((call) == status && strstr(whip_last_error(), part))
#define NULL_FAILS(call) FAILS(call, WHIP_INVALID, "null")

enum { VOCABULARY = 300, X = 'x' + 3 };

static void expect(int holds, int line) {
    if (!holds) fprintf(stderr, "line %d; the last error was: %s\n", line, whip_last_error()), exit(1);
}

static void embeddings(const char *path) {
    enum { WIDTH = 256 };
    const char *texts[] = {"one", "two", NULL};
    float both[2 * WIDTH], second[WIDTH];
    whip_model *model;
    whip_embedder *embedder;
    size_t width;
    OK(whip_model_open(path, &model));
    NULL_FAILS(whip_embedder_new(NULL, NULL, NULL, &embedder));
    FAILS(whip_embedder_new(model, NULL, "none", &embedder), WHIP_INVALID, "poolings");
    OK(whip_embedder_new(model, &(whip_options){.size = sizeof(whip_options), .device = "cpu", .threads = 1},
                         "mean", &embedder));
    whip_model_free(model);
    OK(whip_embedder_describe(embedder, &width, NULL, NULL));
    EXPECT(width == WIDTH);
    OK(whip_embedder_embed(embedder, texts, 2, both, 2 * WIDTH));
    OK(whip_embedder_embed(embedder, texts + 1, 1, second, WIDTH));
    EXPECT(!memcmp(both + WIDTH, second, sizeof second) && memcmp(both, second, sizeof second));
    FAILS(whip_embedder_embed(embedder, texts, 2, second, WIDTH), WHIP_INVALID, "512 elements");
    NULL_FAILS(whip_embedder_embed(embedder, texts + 2, 1, second, WIDTH));
    FAILS(whip_embedder_rank(embedder, "a", texts, 2, both, 2), WHIP_INVALID, "no reranker");
    whip_embedder_free(embedder);
}

static void null_handles(void) {
    whip_model *model = (whip_model *)1;
    whip_session *session;
    whip_tensor *tensor;
    whip_trace *trace;
    const whip_piece *piece;
    uint32_t token = 1, *tokens;
    size_t count;
    uint8_t ends;
    double number;
    char *text;
    NULL_FAILS(whip_model_open(NULL, &model));
    EXPECT(model == NULL);
    NULL_FAILS(whip_model_open("x", NULL));
    NULL_FAILS(whip_fetch(NULL, NULL, NULL, &text));
    NULL_FAILS(whip_device_at(0, NULL));
    NULL_FAILS(whip_model_define(NULL, NULL, &model));
    NULL_FAILS(whip_model_describe(NULL, NULL, NULL));
    NULL_FAILS(whip_tokenize(NULL, "a", 1, 0, &tokens, &count));
    NULL_FAILS(whip_detokenize(NULL, &token, 1, &text, NULL));
    NULL_FAILS(whip_token_ends(NULL, 1, &ends));
    NULL_FAILS(whip_chat_encode(NULL, NULL, 0, 0, &tokens, &count));
    NULL_FAILS(whip_chat_render(NULL, NULL, 0, 0, &text));
    NULL_FAILS(whip_session_new(NULL, NULL, NULL, NULL, &session));
    NULL_FAILS(whip_session_describe(NULL, NULL, NULL, NULL));
    NULL_FAILS(whip_session_emit(NULL, "plan", 0, &text));
    NULL_FAILS(whip_session_set_sampling(NULL, NULL));
    NULL_FAILS(whip_session_prefill(NULL, &token, 1, NULL, NULL));
    NULL_FAILS(whip_session_decode(NULL, 1, NULL));
    NULL_FAILS(whip_session_logits(NULL, NULL, 0));
    NULL_FAILS(whip_session_generate(NULL, &token, 1, NULL, 0, NULL));
    NULL_FAILS(whip_session_next(NULL, &piece));
    NULL_FAILS(whip_tensor_new(WHIP_FLOAT32, NULL, 1, NULL, 1, &tensor));
    NULL_FAILS(whip_tensor_describe(NULL, NULL, NULL, NULL));
    NULL_FAILS(whip_weights_tensor(NULL, "a", &tensor));
    NULL_FAILS(whip_weights_number(NULL, "a", &number));
    NULL_FAILS(whip_weights_text(NULL, "a", &text));
    NULL_FAILS(whip_weights_turns(NULL, NULL, &tensor));
    NULL_FAILS(whip_runtime_describe(NULL, NULL, NULL, NULL));
    NULL_FAILS(whip_runtime_evaluate(NULL, NULL, 0));
    NULL_FAILS(whip_runtime_read(NULL, NULL, WHIP_BOOL, &ends, 1));
    NULL_FAILS(whip_trace_new(NULL, NULL, 0, &trace));
    NULL_FAILS(whip_trace_stage(NULL, SIZE_MAX, NULL, 0, &count));
    NULL_FAILS(whip_trace_start(NULL, NULL, 0));
    NULL_FAILS(whip_trace_run(NULL, 0, &tensor, 1));
    NULL_FAILS(whip_op_add(NULL, NULL, &tensor));
    NULL_FAILS(whip_op_cat((const whip_tensor *[]){NULL}, 1, 0, &tensor));
    whip_session_cancel(NULL), whip_session_free(NULL), whip_model_free(NULL), whip_free(NULL);
    whip_tensor_free(NULL), whip_weights_free(NULL), whip_runtime_free(NULL), whip_trace_free(NULL);
}

static void text(const whip_model *model) {
    uint32_t *tokens, outside = VOCABULARY;
    size_t count, size;
    uint8_t ends;
    char *text;
    OK(whip_tokenize(model, "a\0\xc3\xa9</s>", 8, WHIP_PLAIN, &tokens, &count));
    OK(whip_detokenize(model, tokens + count - 8, 8, &text, &size));
    EXPECT(size == 8 && !memcmp(text, "a\0\xc3\xa9</s>", 9));
    whip_free(tokens), whip_free(text);
    OK(whip_tokenize(model, "</s>", 4, 0, &tokens, &count));
    OK(whip_token_ends(model, tokens[count - 1], &ends));
    EXPECT(ends);
    whip_free(tokens);
    OK(whip_chat_render(model, &(whip_message){"user", "hi"}, 1, WHIP_THINK, &text));
    EXPECT(!strcmp(text, "u:hi;a:<think>"));
    whip_free(text);
    FAILS(whip_tokenize(model, "\xff", 1, 0, &tokens, &count), WHIP_INVALID, "not UTF-8");
    FAILS(whip_tokenize(model, "a", 1, WHIP_RAW, &tokens, &count), WHIP_INVALID, "flags");
    FAILS(whip_detokenize(model, &outside, 1, &text, NULL), WHIP_INVALID, "token 300");
    NULL_FAILS(whip_chat_encode(model, &(whip_message){"user", NULL}, 1, 0, &tokens, &count));
}

static void options(const whip_model *model) {
    whip_session *session;
    whip_runtime *runtime;
    struct { whip_options known; size_t newer; } future = {{.size = sizeof future, .device = "cpu"}, 0};
    OK(whip_runtime_new(&future.known, &runtime));
    whip_runtime_free(runtime);
    future.newer = 1;
    FAILS(whip_runtime_new(&future.known, &runtime), WHIP_UNSUPPORTED, "update the library");

    /* What lies past an older program's struct is not read. */
    whip_options past = {.size = offsetof(whip_options, context), .device = "cpu:0", .threads = SIZE_MAX};
    OK(whip_runtime_new(&past, &runtime));
    whip_runtime_free(runtime);
    FAILS(whip_runtime_new(&(whip_options){0}, &runtime), WHIP_INVALID, "sizeof(whip_options)");
    whip_options bad = {.size = sizeof bad, .device = "abacus"};
    FAILS(whip_session_new(model, &bad, NULL, NULL, &session), WHIP_INVALID, "the backends are");
    bad.device = "cpu", bad.context = SIZE_MAX;
    FAILS(whip_session_new(model, &bad, NULL, NULL, &session), WHIP_INVALID, "context");
}

typedef struct { uint64_t calls, done, total; } Progress;

static void note(void *user, const char *stage, uint64_t done, uint64_t total) {
    Progress *so_far = user;
    EXPECT(*stage && (so_far->calls ? done > so_far->done : done == 0) && done <= total);
    *so_far = (Progress){so_far->calls + 1, done, total};
}

static size_t read_reply(const whip_session *session, char *text, uint32_t end) {
    const whip_piece *piece;
    size_t count = 0;
    for (*text = '\0'; count++ == 0 || !piece->end; strcat(text, piece->text))
        OK(whip_session_next(session, &piece));
    EXPECT(piece->end == end);
    return count - 1;
}

static void session(whip_model *model) {
    whip_session *session;
    whip_options options = {.size = sizeof options, .device = "cpu", .context = 24, .chunk = 4, .threads = 2};
    Progress progress = {0, 0, 0};
    OK(whip_session_new(model, &options, note, &progress, &session));
    EXPECT(progress.calls > 10 && progress.done == progress.total);
    whip_model_free(model);
    const whip_device *device;
    size_t context, reused;
    OK(whip_session_describe(session, &device, &context, NULL));
    EXPECT(!strcmp(device->id, "cpu:0") && context == 24);

    float cold[VOCABULARY], warm[VOCABULARY];
    uint32_t prompt[25] = {1, 9, 8, 7, 6, 5, 4, 3, 20, 30}, next, outside = VOCABULARY;
    FAILS(whip_session_logits(session, cold, VOCABULARY), WHIP_INVALID, "no logits");
    OK(whip_session_prefill(session, prompt, 10, &reused, &next));
    OK(whip_session_logits(session, cold, VOCABULARY));
    EXPECT(reused == 0);
    for (size_t n = 0; n < VOCABULARY; n++) EXPECT(cold[n] <= cold[next]);
    OK(whip_session_decode(session, next, &next));
    OK(whip_session_prefill(session, prompt, 10, &reused, NULL));
    OK(whip_session_logits(session, warm, VOCABULARY));
    EXPECT(reused == 9 && !memcmp(cold, warm, sizeof cold));
    FAILS(whip_session_logits(session, warm, 299), WHIP_INVALID, "300 elements, not 299");
    FAILS(whip_session_prefill(session, &outside, 1, NULL, NULL), WHIP_INVALID, "token 300");
    FAILS(whip_session_decode(session, UINT32_MAX, NULL), WHIP_INVALID, "token 4294967295");
    FAILS(whip_session_prefill(session, prompt, 0, NULL, NULL), WHIP_INVALID, "no tokens");
    FAILS(whip_session_prefill(session, prompt, 25, NULL, NULL), WHIP_CONTEXT_FULL, "25 tokens");

    whip_sampling sampling = {.size = sizeof sampling, .temperature = NAN};
    FAILS(whip_session_set_sampling(session, &sampling), WHIP_INVALID, "temperature");
    sampling.temperature = 1, sampling.biases = &(whip_bias){X, 1000}, sampling.bias_count = 1;
    OK(whip_session_set_sampling(session, &sampling));
    char reply[32];
    const whip_piece *piece;
    whip_limits limits = {.size = sizeof limits, .tokens = 3, .stops = (const char *[]){"xxxx"}, .stop_count = 1};
    OK(whip_session_generate(session, prompt, 10, &limits, 0, NULL));
    EXPECT(read_reply(session, reply, WHIP_END_LIMIT) == 3 && !strcmp(reply, "xxx"));
    FAILS(whip_session_next(session, &piece), WHIP_INVALID, "no reply");
    limits.tokens = 0;
    OK(whip_session_generate(session, prompt, 10, &limits, WHIP_RAW, NULL));
    EXPECT(read_reply(session, reply, WHIP_END_STOP) == 4 && !*reply);

    OK(whip_session_generate(session, prompt, 10, NULL, 0, NULL));
    for (int n = 0; n < 2; n++) OK(whip_session_next(session, &piece));
    whip_session_cancel(session);
    FAILS(whip_session_next(session, &piece), WHIP_CANCELLED, "cancelled");
    OK(whip_session_generate(session, prompt, 22, NULL, 0, &reused));
    EXPECT(read_reply(session, reply, WHIP_END_CONTEXT) == 4 && !strcmp(reply, "xxx") && reused == 10);

    /* It is freed with a step in flight. */
    OK(whip_session_generate(session, prompt, 10, NULL, 0, NULL));
    for (int n = 0; n < 2; n++) OK(whip_session_next(session, &piece));
    whip_session_free(session);
}

static void tensors(const char *path) {
    whip_runtime *runtime;
    whip_weights *weights;
    whip_trace *trace;
    whip_tensor *x, *y, *z, *result;
    int64_t shape[] = {2};
    float values[2];
    size_t stage;
    OK(whip_runtime_new(&(whip_options){.size = sizeof(whip_options), .device = "cpu"}, &runtime));
    OK(whip_tensor_new(WHIP_FLOAT32, shape, 1, (float[]){3, -4}, 2, &x));
    OK(whip_tensor_parameter(WHIP_FLOAT32, shape, 1, &y));
    OK(whip_op_mul(x, y, &z));
    FAILS(whip_runtime_read(runtime, z, WHIP_FLOAT32, values, 2), WHIP_INVALID, "only inside its trace");
    FAILS(whip_op_to(x, 77, &result), WHIP_INVALID, "no type 77");
    FAILS(whip_op_sum(x, (int64_t[]){INT64_MIN}, 1, 0, &result), WHIP_INVALID, "no such axis");

    OK(whip_trace_new(runtime, (const whip_tensor *[]){y}, 1, &trace));
    OK(whip_trace_stage(trace, SIZE_MAX, (const whip_tensor *[]){z}, 1, &stage));
    FAILS(whip_trace_run(trace, stage, &result, 1), WHIP_INVALID, "start a call");
    FAILS(whip_trace_start(trace, NULL, 0), WHIP_INVALID, "takes [f32[2]], not []");
    OK(whip_trace_start(trace, (const whip_tensor *[]){x}, 1));
    whip_tensor_free(x), whip_tensor_free(y), whip_tensor_free(z);
    FAILS(whip_trace_run(trace, 5, &result, 1), WHIP_INVALID, "no stage 5");
    FAILS(whip_trace_run(trace, stage, &result, 2), WHIP_INVALID, "1 elements, not 2");
    OK(whip_trace_run(trace, stage, &result, 1));
    OK(whip_runtime_read(runtime, result, WHIP_FLOAT32, values, 2));
    EXPECT(values[0] == 9 && values[1] == 16);
    whip_tensor_free(result), whip_runtime_free(runtime), whip_trace_free(trace);

    const int64_t *lengths;
    OK(whip_weights_open(path, &weights));
    FAILS(whip_weights_tensor(weights, "absent", &x), WHIP_NOT_FOUND, "absent");
    OK(whip_weights_tensor(weights, "output.weight", &x));
    whip_weights_free(weights);
    OK(whip_tensor_describe(x, NULL, &lengths, NULL));
    EXPECT(lengths[0] == VOCABULARY);
    whip_tensor_free(x);
}

int main(int argc, char **argv) {
    whip_model *model;
    EXPECT(argc == 2 && *whip_version() && strstr(whip_backends(), "cpu"));
    null_handles();
    embeddings(argv[1]);
    FAILS(whip_model_open(argv[0], &model), WHIP_FILE, argv[0]);
    OK(whip_model_open(argv[1], &model));
    text(model);
    options(model);
    session(model);
    tensors(argv[1]);
    puts("done");
}
