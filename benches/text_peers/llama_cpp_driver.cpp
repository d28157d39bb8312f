// Generates and scores with llama.cpp's batch API, speaking the protocol in benchlib/text_engine.py.
// It is C++ so that no interpreter counts toward llama.cpp's time or memory.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

namespace {

using Tokens = std::vector<llama_token>;
using Clock = std::chrono::steady_clock;

[[noreturn]] void fail(const char* why) {
    std::cerr << why << '\n';
    std::exit(1);
}

double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

struct Generator {
    llama_context* context;
    llama_batch batch;
    int vocabulary;
    int pack_tokens;
    int max_outputs;

    void add(llama_token token, size_t position, size_t sequence, bool wants_logits) {
        const int row = batch.n_tokens++;
        batch.token[row] = token;
        batch.pos[row] = position;
        batch.n_seq_id[row] = 1;
        batch.seq_id[row][0] = sequence;
        batch.logits[row] = wants_logits;
    }

    // Runs and empties the batch, extending each sequence that asked for logits by its likeliest token.
    void step(std::vector<Tokens>& outputs) {
        if (llama_decode(context, batch) != 0) fail("llama_decode failed");
        for (int row = 0; row < batch.n_tokens; row++) {
            if (!batch.logits[row]) continue;
            const float* logits = llama_get_logits_ith(context, row);
            outputs[batch.seq_id[row][0]].push_back(std::max_element(logits, logits + vocabulary) - logits);
        }
        batch.n_tokens = 0;
    }

    void answer(const std::vector<Tokens>& prompts, size_t output_tokens) {
        llama_memory_clear(llama_get_memory(context), false);
        std::vector<Tokens> outputs(prompts.size());
        double first_token_seconds = 0;
        const auto start = Clock::now();
        for (size_t sequence = 0; sequence < prompts.size(); sequence++) {
            const Tokens& prompt = prompts[sequence];
            for (size_t i = 0; i < prompt.size(); i++) add(prompt[i], i, sequence, i + 1 == prompt.size());
            const bool last = sequence + 1 == prompts.size();
            if (last || batch.n_tokens + int(prompts[sequence + 1].size()) > pack_tokens) {
                step(outputs);
                if (first_token_seconds == 0) first_token_seconds = seconds_since(start);
            }
        }
        const double prompts_seconds = seconds_since(start);
        for (size_t done = 1; done < output_tokens; done++) {
            for (size_t sequence = 0; sequence < prompts.size(); sequence++) {
                add(outputs[sequence].back(), prompts[sequence].size() + done - 1, sequence, true);
            }
            step(outputs);
        }
        const double seconds = seconds_since(start);

        std::cout << R"({"seconds":)" << seconds << R"(,"first_token_seconds":)" << first_token_seconds
                  << R"(,"prompts_seconds":)" << prompts_seconds << R"(,"tokens":[)";
        for (size_t sequence = 0; sequence < outputs.size(); sequence++) {
            std::cout << (sequence ? ",[" : "[");
            for (size_t i = 0; i < output_tokens; i++) std::cout << (i ? "," : "") << outputs[sequence][i];
            std::cout << ']';
        }
        std::cout << "]}" << std::endl;
    }

    double log_probability(int row, llama_token token) const {
        const float* logits = llama_get_logits_ith(context, row);
        const double largest = *std::max_element(logits, logits + vocabulary);
        double total = 0;
        for (int i = 0; i < vocabulary; i++) total += std::exp(logits[i] - largest);
        return logits[token] - largest - std::log(total);
    }

    // Prints the log-probability of each token from the index `first` on, given those before it.
    void score(const Tokens& tokens, size_t first) {
        llama_memory_clear(llama_get_memory(context), false);
        std::cout << '[';
        int outputs = 0;
        for (size_t next = 1; next < tokens.size(); next++) {
            add(tokens[next - 1], next - 1, 0, next >= first);
            outputs += next >= first;
            if (outputs < max_outputs && next + 1 < tokens.size()) continue;
            if (llama_decode(context, batch) != 0) fail("llama_decode failed");
            for (int row = batch.n_tokens - outputs; row < batch.n_tokens; row++) {
                const size_t predicted = batch.pos[row] + 1;
                std::cout << (predicted > first ? "," : "") << log_probability(row, tokens[predicted]);
            }
            batch.n_tokens = outputs = 0;
        }
        std::cout << ']' << std::endl;
    }
};

}  // namespace

int main(int argc, char** argv) {
    if (argc != 12) {
        fail("arguments: GGUF KV_TOKENS SEQUENCES OUTPUTS FLASH_ATTENTION UNIFIED_KV BATCH UBATCH REPACK MMAP THREADS");
    }
    const auto number = [&](int index) { return std::atoi(argv[index]); };

    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.use_extra_bufts = number(9);
    loading.load_mode = number(10) ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
    llama_model* model = llama_model_load_from_file(argv[1], loading);
    if (!model) fail("cannot load the model");

    llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = number(2);
    options.n_seq_max = number(3);
    options.n_outputs_max = number(4);
    options.flash_attn_type = number(5) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.kv_unified = number(6);
    options.n_ubatch = number(8);
    options.n_threads = options.n_threads_batch = number(11);
    llama_context* context = llama_init_from_model(model, options);
    if (!context) fail("cannot make a context");
    if (llama_n_ctx(context) != options.n_ctx) fail("the KV cache is not of the size asked for");

    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    Generator generator{context, llama_batch_init(options.n_batch, 0, 1), vocabulary, number(7), number(4)};
    std::cout << "with ggml " << ggml_version() << std::endl;

    for (std::string line; std::getline(std::cin, line);) {
        std::istringstream fields(line);
        std::string command, field;
        std::getline(fields, command, ',');
        std::getline(fields, field, ',');
        const size_t count = std::stoul(field);
        std::vector<Tokens> prompts;
        while (std::getline(fields, field, ',')) {
            std::istringstream ids(field);
            prompts.emplace_back(std::istream_iterator<llama_token>(ids), std::istream_iterator<llama_token>());
        }
        if (command == "score") generator.score(prompts[0], count);
        else generator.answer(prompts, count);
    }
}
