#include <algorithm>
#include <map>
#include <sstream>
#include <stdexcept>

#include "program.h"

namespace stand_in {
namespace {

using Tokens = std::span<const std::string>;

bool is_in_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
         std::string_view("_%$.-").find(letter) != std::string_view::npos;
}

std::vector<std::string> split_tokens(const std::string& text) {
  std::vector<std::string> tokens;
  for (size_t at = 0; at < text.size();) {
    size_t end = at + 1;
    if (text.compare(at, 2, "//") == 0) {
      end = text.find('\n', at);
    } else if (std::isspace(static_cast<unsigned char>(text[at])) == 0) {
      while (is_in_word(text[at]) && end < text.size() && is_in_word(text[end])) ++end;
      tokens.push_back(text.substr(at, end - at));
    }
    at = end;
  }
  return tokens;
}

size_t find(Tokens tokens, std::string_view wanted) {
  return std::ranges::find(tokens, wanted) - tokens.begin();
}

// 0f and 0d are followed by the bits of a float and of a double.
uint64_t parse_number(const std::string& text) {
  constexpr int kHexadecimal = 16;
  if (text.starts_with("0f") || text.starts_with("0d"))
    return std::stoull(text.substr(2), nullptr, kHexadecimal);
  return std::stoull(text, nullptr, 0);
}

class Parser {
 public:
  Program run(Tokens tokens) {
    tokens = tokens.subspan(find(tokens, ".entry"));
    const Tokens header = tokens.first(find(tokens, "{"));
    program_.name = header[1];
    program_.argument_bytes = declare(header, 0);
    if (const size_t at = find(header, ".maxntid"); at < header.size())
      program_.max_threads = parse_number(header[at + 1]);
    for (tokens = tokens.subspan(header.size()); !tokens.empty();)
      tokens = tokens.subspan(take(tokens));
    for (const auto& [at, label] : branches_) program_.instructions[at].target = labels_.at(label);
    return std::move(program_);
  }

 private:
  // For `name[bytes]` at that address. Returns the bytes.
  size_t declare(Tokens declaration, size_t address) {
    const size_t bracket = find(declaration, "[");
    program_.constants.emplace_back(register_of(declaration[bracket - 1]), address);
    return parse_number(declaration[bracket + 1]);
  }

  // Returns the number of tokens that it has used.
  size_t take(Tokens tokens) {
    if (tokens[0] == "{" || tokens[0] == "}") return 1;
    if (tokens[1] == ":") {
      labels_[tokens[0]] = program_.instructions.size();
      return 2;
    }
    const Tokens statement = tokens.first(find(tokens, ";"));
    if (statement[0] == ".shared") {
      program_.shared_bytes += declare(statement, program_.shared_bytes);
    } else if (statement[0] != ".reg" && statement[0] != ".pragma") {
      add_instruction(statement);
    }
    return statement.size() + 1;
  }

  int register_of(const std::string& name) {
    const auto [entry, is_new] = registers_.emplace(name, program_.register_count);
    if (!is_new) return entry->second;
    ++program_.register_count;
    if (name[0] == '-' || std::isdigit(static_cast<unsigned char>(name[0])) != 0) {
      program_.constants.emplace_back(entry->second, parse_number(name));
    } else if (name.find('.') != std::string::npos) {
      throw std::runtime_error("the special register " + name + " is not emulated");
    }
    return entry->second;
  }

  std::vector<Operand> parse_operands(Tokens tokens) {
    std::vector<Operand> operands(tokens.empty() ? 0 : 1);
    bool is_in_vector = false;
    for (size_t at = 0; at < tokens.size(); ++at) {
      const std::string& token = tokens[at];
      if (token == "{" || token == "}") {
        is_in_vector = token == "{";
      } else if (token == "," && !is_in_vector) {
        operands.emplace_back();
      } else if (token == "+") {
        operands.back().offset = static_cast<int64_t>(parse_number(tokens[++at]));
      } else if (is_in_word(token[0])) {
        operands.back().registers.push_back(register_of(token));
      } else if (token != "," && token != "[" && token != "]") {
        throw std::runtime_error("an operand with " + token + " is not emulated");
      }
    }
    return operands;
  }

  void add_instruction(Tokens tokens) {
    using enum Instruction::Flow;
    Instruction& instruction = program_.instructions.emplace_back();
    for (const std::string& token : tokens) instruction.text += token + ' ';
    if (tokens[0] == "@") {
      instruction.is_guard_negated = tokens[1] == "!";
      tokens = tokens.subspan(instruction.is_guard_negated ? 3 : 2);
      instruction.guard = register_of(*std::prev(tokens.begin()));
    }
    Opcode opcode;
    std::istringstream name(tokens[0]);
    for (std::string part; std::getline(name, part, '.');) opcode.parts.push_back(part);
    const std::map<std::string, Instruction::Flow> flows{
        {"bra", Branch}, {"ret", Return}, {"bar", Barrier}, {"shfl", WholeWarp}};
    if (flows.contains(opcode.parts[0])) instruction.flow = flows.at(opcode.parts[0]);
    if (instruction.flow == Branch)
      branches_.emplace_back(program_.instructions.size() - 1, tokens[1]);
    if (instruction.flow != Next && instruction.flow != WholeWarp) return;

    const std::vector<Operand> operands = parse_operands(tokens.subspan(1));
    instruction.action = decode_transfer(opcode, operands);
    if (!instruction.action) instruction.action = decode_arithmetic(opcode, operands);
    if (!instruction.action) throw std::runtime_error(instruction.text + "is not emulated");
  }

  Program program_;
  std::map<std::string, int> registers_{
      {"%tid.x", ThreadX}, {"%ctaid.x", BlockX}, {"%ctaid.y", BlockY}};
  std::map<std::string, size_t> labels_;
  std::vector<std::pair<size_t, std::string>> branches_;
};

}  // namespace

bool Opcode::has(std::string_view part) const { return std::ranges::count(parts, part) > 0; }

Type::Type(const std::string& name) : kind(name[0]), bits(name == "pred" ? 1 : 0) {
  size_t digits = 0;
  if (bits == 0) bits = std::stoi(name.substr(1), &digits);
  if (name != "pred" && digits + 1 != name.size())
    throw std::runtime_error("the type " + name + " is not emulated");
}

Program parse(const std::string& ptx) { return Parser().run(split_tokens(ptx)); }

}  // namespace stand_in
